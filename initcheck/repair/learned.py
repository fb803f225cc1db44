"""Weights that hold some training, which a redraw would throw away.

A little training leaves each weight looking like a fresh draw, so the rules still judge it as one. These signs
are enough to leave it alone.
"""

import math
from collections.abc import Callable, Mapping
from itertools import pairwise

from torch import Tensor

from initcheck.probe.alignment import alignment
from initcheck.record import Parameter
from initcheck.structure import Structure

_NATS = 10  # a model that knows nothing of the labels gains this much on them once in e^10 batches
_WRITES = 50  # an initializer writes a tensor a few times, and an optimizer once a step
_ALIGNED, _UNRELATED = 6.0, 2.0  # standard errors
_PAIRS = 12
_Score = Callable[[Parameter], float | None]  # of a matrix with the one before it


def learned(model: Structure, tensors: Mapping[str, Tensor]) -> frozenset[str]:
    """Their names. Constants hold nothing."""
    earlier = {second.name: first for first, second in pairwise(model.matrices)}

    def score(second: Parameter) -> float | None:
        first = earlier.get(second.name)
        return first and alignment(tensors[first.name], first.use, tensors[second.name], second.use)

    stepped, modules = _stepped(model, tensors), {p.module for p in model.parameters.values()}
    fits = model.record.loss.lead * model.record.batch > _NATS
    if any(p.pretrained for p in model.parameters.values()):  # the others are new, unless they have signs of their own
        pairs = [pair for pair in pairwise(model.matrices) if not all(p.pretrained for p in pair)]
        modules = stepped | {p.module for pair in pairs if (score(pair[1]) or 0) > _ALIGNED for p in pair}
    elif stepped or fits or _are_aligned(model, score):
        modules -= _new_at_the_end(model, score, modules if fits else stepped)
    else:
        return frozenset()
    return frozenset(p.name for p in model.parameters.values() if p.std > 0 and p.module in modules)


def _are_aligned(model: Structure, score: _Score) -> bool:
    some = model.matrices[1 :: 1 + len(model.matrices) // _PAIRS]
    scores = [value for value in map(score, some) if value is not None]
    return bool(scores) and max(*scores, sum(scores) / math.sqrt(len(scores))) > _ALIGNED


def _new_at_the_end(model: Structure, score: _Score, trained: set[str]) -> set[str]:
    """Last layers that know nothing of those before them, and a head that is worse than chance on the given targets."""
    loss, new = model.record.loss, set()
    misses = not loss.drawn and (loss.value or 0) > (loss.expected or math.inf)
    for matrix in reversed(model.matrices):
        value = score(matrix)
        doubtful = (misses and model.place(matrix) in model.heads) or (
            value is not None and matrix.module not in trained
        )
        if (value or 0) > _UNRELATED or not doubtful:
            break
        new.add(matrix.module)
    return new


def _stepped(model: Structure, tensors: Mapping[str, Tensor]) -> set[str]:
    """Modules that were changed in place many times. A constant in one shows a loop that initializes instead."""
    often = [p for p in model.parameters.values() if tensors[p.name]._version >= _WRITES]
    reset = any(p.constant and p.size > 1 and p.grad_norm for p in often)
    return set() if reset else {p.module for p in often}
