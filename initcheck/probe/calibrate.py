"""The factor that brings each layer's output to a given size, for all layers in one forward pass."""

import math
from collections.abc import Mapping
from functools import partial

from torch import Tensor, nn

from initcheck.probe import moments
from initcheck.probe.anatomy import Anatomy
from initcheck.probe.guard import weights_kept
from initcheck.probe.state import running
from initcheck.probe.task import Task


def calibrate(model: nn.Module, task: Task, sizes: Mapping[str, float]) -> dict[str, float]:
    """`sizes` holds an RMS by module. With zero biases, scaling an output is scaling its weights."""
    anatomy = Anatomy(model)
    factors: dict[str, float] = {}

    def rescale(name: str, module: nn.Module, args: tuple, output: Tensor) -> Tensor:
        if name not in factors:
            rms = math.hypot(*moments.fetch([moments.mean_and_std(moments.real(output))])[0])
            factors[name] = float(f"{sizes[name] / rms:.3g}") if 0 < rms < math.inf else 1.0
        return output * factors[name]

    hooks = [anatomy.modules[name].register_forward_hook(partial(rescale, name)) for name in sizes]
    try:
        with running(anatomy, task), weights_kept(anatomy), task.precision(anatomy.device):
            task.copied_to(anatomy.device).forward(anatomy.model)
    finally:
        for hook in hooks:
            hook.remove()
    return factors
