"""The loss with the large layers at zero, which stands in for chance where no formula gives that."""

import math
from collections.abc import Sequence
from dataclasses import replace

from initcheck.errors import InitcheckError
from initcheck.probe.anatomy import Anatomy
from initcheck.probe.sweep import sweep
from initcheck.probe.task import Task
from initcheck.record import Loss
from initcheck.structure import Structure

_LARGE_STD = 3.0  # scores below it keep ten classes' cross-entropy within about twice chance
_LARGE_MEAN = 5.0  # a detector's usual bias for rare positives is smaller


def large_layers(model: Structure) -> list[int]:
    """The fresh layers that may explain a loss of unknown chance. Only they are worth another pass."""
    loss, layers = model.record.loss, model.record.start.layers
    if loss.value is None or not 0 < loss.value < math.inf or loss.expected is not None:
        return []
    weights = [p for p in sorted(model.live) if layers[p].role == "weight"]
    large = [p for p in weights if layers[p].std > _LARGE_STD or abs(layers[p].mean) > _LARGE_MEAN]
    if _large_outputs(model):  # lookups that meet in a dot product make a large score of values of unit size
        large += [p for p in sorted(model.live) if layers[p].role == "embedding" and not model.mixed_later[p]]
    fresh = [p for p in large if layers[p].parameters and not (model.is_pretrained(p) or model.scale_is_removed(p))]
    return [] if all(model.mixed_later[position] for position in fresh) else fresh  # the last weights brought it back


def against_silence(model: Structure, large: Sequence[int], anatomy: Anatomy, task: Task) -> Loss | None:
    """None where zeros are no fair guess: the loss refuses them, or is not positive there."""
    layers = model.record.start.layers
    silenced = frozenset(layers[position].parameters for position in large)
    try:
        at_zero = sweep(anatomy, replace(task, silenced=silenced)).loss.value
    except InitcheckError:
        return None
    if at_zero is None or not 0 < at_zero < math.inf:
        return None
    suspects = _large_outputs(model) if layers[large[0]].role == "embedding" else model.heads.intersection(large)
    culprit = max(suspects or large[:1], key=lambda position: layers[position].rms)
    last = [layers[position] for position in (*large, culprit) if not model.mixed_later[position]]
    doubtful = all(layer.std < 2 * _LARGE_STD and abs(layer.mean) < 2 * _LARGE_MEAN for layer in last)
    loss = model.record.loss
    return Loss("custom", loss.value, at_zero, drawn=loss.drawn, scores=culprit, doubtful=doubtful)


def _large_outputs(model: Structure) -> set[int]:
    return {position for position in model.seen.outputs if model.record.start.layers[position].std > _LARGE_STD}
