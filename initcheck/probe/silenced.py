"""The loss with the large layers at zero, which stands in for chance where no formula gives that."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from initcheck.errors import InitcheckError
from initcheck.probe.anatomy import Anatomy
from initcheck.probe.sweep import sweep
from initcheck.probe.task import Task
from initcheck.record import Loss
from initcheck.structure import Structure

_LARGE_STD = 3.0  # scores below it keep ten classes' cross-entropy within about twice chance
_LARGE_MEAN = 10.0  # a bias for rare positives is smaller


def large_layers(model: Structure) -> list[int]:
    """The fresh layers that may explain a loss of unknown chance. Only they are worth another pass."""
    loss, layers = model.record.loss, model.record.start.layers
    if loss.value is None or not 0 < loss.value < math.inf or loss.expected is not None:
        return []
    modules = [p for p in sorted(model.live) if layers[p].role == "weight" and layers[p].name == layers[p].module]
    large = [p for p in modules if layers[p].std > _LARGE_STD or abs(layers[p].mean) > _LARGE_MEAN]
    fresh = [p for p in large if not (model.is_pretrained(p) or model.scale_is_removed(p))]
    return [] if all(model.mixed_later[position] for position in fresh) else fresh  # the last weights brought it back


def against_silence(model: Structure, large: Sequence[int], anatomy: Anatomy, task: Task) -> Loss | None:
    """None where zeros are no fair guess: the loss refuses them, or is not positive there."""
    modules = {anatomy.modules[model.layers[position].module] for position in large}
    hooks = [module.register_forward_hook(_zeroed) for module in modules]
    try:
        at_zero = sweep(anatomy, task).loss.value
    except InitcheckError:
        return None
    finally:
        for hook in hooks:
            hook.remove()
    if at_zero is None or not 0 < at_zero < math.inf:
        return None
    culprit = max(model.heads.intersection(large) or large[:1], key=lambda position: model.layers[position].rms)
    return Loss("custom", model.record.loss.value, at_zero, drawn=model.record.loss.drawn, scores=culprit)


def _zeroed(module: nn.Module, args: tuple, output: Any) -> Any:
    return output * 0 if isinstance(output, Tensor) else output
