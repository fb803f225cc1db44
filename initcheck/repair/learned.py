"""Weights that hold some training, which a redraw would throw away.

A little training leaves each weight looking like a fresh draw, so the rules still judge it as one. These signs
are enough to leave it alone.
"""

import math
from collections.abc import Callable, Mapping
from itertools import pairwise
from statistics import median_low

from torch import Tensor

from initcheck.probe.alignment import alignment
from initcheck.probe.sharded import whole
from initcheck.record import LARGEST_GAIN, Parameter
from initcheck.structure import Structure

_NATS = 10  # over a batch: more than luck with single labels gives
_LEAD = 1.2  # nats a label, which takes four classes: a random function often tells two or three apart
_FITS = 4.5  # standard errors, which takes six classes, but shows long before the loss falls
_EXPLAINED = 0.8  # of the targets' variance: a random function of one input may reach half
_WRITES = 50  # an initializer writes a tensor a few times, and an optimizer once a step
_ALIGNED, _UNRELATED = 6.0, 2.0  # standard errors
_AMPLIFIES = 3.0  # standard errors
_ROUNDING = 0.02  # of a layer's size: a smaller spread may be bfloat16's
_SAMPLED = 128  # units, at most, that a spread comes from
_PAIRS = 12
_LEAST_RANK = 3  # of an adapter: with fewer columns, training may not show in them
_Score = Callable[[Parameter], float | None]  # of a matrix with the one before it


def learned(model: Structure, tensors: Mapping[str, Tensor]) -> frozenset[str]:
    """Their names. Constants hold nothing."""
    earlier = {second.name: first for first, second in pairwise(model.matrices)}

    def score(second: Parameter) -> float | None:
        first = earlier.get(second.name)
        return first and alignment(tensors[first.name], first.use, tensors[second.name], second.use)

    stepped, modules = _stepped(model, tensors), {p.module for p in model.parameters.values()}
    fits = _fits_the_labels(model) or _fits_the_values(model)
    if any(a.up.pretrained and a.up.name not in model.record.balanced_adapters for a in model.adapters):
        modules -= _new_at_the_end(model, lambda _: None, modules if fits else stepped)  # the rest trained with them
    elif any(p.pretrained for p in model.parameters.values()):
        if not fits:  # the others are new, unless they have signs of their own
            pairs = [pair for pair in pairwise(model.matrices) if not all(p.pretrained for p in pair)]
            modules = stepped | {p.module for pair in pairs if (score(pair[1]) or 0) > _ALIGNED for p in pair}
    elif stepped or fits or _are_aligned(model, score):
        modules -= _new_at_the_end(model, score, modules if fits else stepped)
    elif _amplification(model) > _AMPLIFIES:  # too faint to tell one hidden layer from another
        hidden = {p.module for p in model.matrices if model.place(p) not in model.heads}
        modules -= _new_at_the_end(model, score, hidden)
    else:
        modules = set()
    thin = [a for a in model.adapters if a.up.std > 0 and a.up.use.fan_in < _LEAST_RANK]
    unsure = frozenset(p.name for a in thin for p in (a.down, a.up) if p.std > 0)
    return unsure.union(p.name for p in model.parameters.values() if p.std > 0 and p.module in modules)


def _are_aligned(model: Structure, score: _Score) -> bool:
    some = model.matrices[1 :: 1 + len(model.matrices) // _PAIRS]
    scores = [value for value in map(score, some) if value is not None]
    return bool(scores) and max(*scores, sum(scores) / math.sqrt(len(scores))) > _ALIGNED


def _amplification(model: Structure) -> float:
    """In standard errors, how much more of this batch most layers pass on than independent draws of their size do."""
    excesses = [excess for matrix in model.matrices if (excess := _excess(model, matrix)) is not None]
    independent = min(len(excesses), _PAIRS)  # blocks on one stream share their sample's luck
    return median_low(excesses) * math.sqrt(independent) if independent > 2 else 0.0


def _excess(model: Structure, matrix: Parameter) -> float | None:
    """Of the output's size and of its spread across samples. At worst each is known from one value for each unit."""
    layers = model.record.start.layers
    layer = layers[model.place(matrix)]
    if not (layer.traits.reads_parent and matrix.use.direct) or matrix.clones:
        return None
    given = layers[layer.parents[0]]
    if not all(0 < _ROUNDING * each.rms < each.profile.spread < math.inf for each in (given, layer)):
        return None
    gain = math.hypot(matrix.gain, matrix.mean * matrix.use.fan_in)  # the most that their mean could add
    biases = (model.parameters[name].rms for name in layer.parameters if name != matrix.name)
    size, spread = math.hypot(gain * given.rms, *biases), gain * given.profile.spread
    return math.log(layer.rms / size * layer.profile.spread / spread) * math.sqrt(min(layer.units, _SAMPLED))


def _fits_the_labels(model: Structure) -> bool:
    """A table that is tied to the head predicts its own input, trained or not."""
    loss = model.record.loss
    leads = loss.lead > _LEAD and loss.lead * model.record.batch > _NATS
    # Scores against other samples, as of prototypes, favour the right class with no training.
    head = None if loss.scores is None else model.matrix_at(loss.scores)
    has_head = head is not None and head.use.fan_out == model.layers[loss.scores or 0].units
    return (leads or (has_head and loss.fit > _FITS)) and not any(p.aliases for p in model.fresh_tables)


def _fits_the_values(model: Structure) -> bool:
    """A way round the head may carry the answer with no training, as it does in a denoiser."""
    heads = [model.matrix_at(position) for position in model.seen.outputs or model.seen.sinks]
    through_head = any(head and model.place(head) in model.heads & model.on_main for head in heads)
    return through_head and not any(path.wrapped for path in model.paths) and model.record.loss.explained > _EXPLAINED


def _new_at_the_end(model: Structure, score: _Score, trained: set[str]) -> set[str]:
    """Last layers that know nothing of those before them or, where that cannot be told, are far too large."""
    new = set()
    for matrix in reversed(model.matrices):
        value = score(matrix)
        if matrix.module in trained or not (matrix.gain > LARGEST_GAIN if value is None else value < _UNRELATED):
            break
        new.add(matrix.module)
    return new


def _stepped(model: Structure, tensors: Mapping[str, Tensor]) -> set[str]:
    """Modules that were changed in place many times, unless an initializer had the last word."""
    versioned = (p for p in model.parameters.values() if not tensors[p.name].is_inference())
    often = [p for p in versioned if tensors[p.name]._version >= _WRITES]
    reset = {p.module for p in often if _is_reset(p, tensors[p.name])}
    return {p.module for p in often} - reset


def _is_reset(parameter: Parameter, tensor: Tensor) -> bool:
    """A few steps move a bias from zero, and some weights past the bound of PyTorch's default draw."""
    if parameter.rms == 0:
        return bool(parameter.grad_norm)
    if parameter.use.job != "matrix" or not tensor.is_floating_point():
        return False
    return 0.9 < whole(tensor.detach()).abs().max().item() * math.sqrt(parameter.use.fan_in) <= 1
