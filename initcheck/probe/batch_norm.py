"""The mean and std on both sides of a batch norm, from the statistics that it saved for its backward pass."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from initcheck.probe import moments
from initcheck.probe.tensors import is_plainly_saved

_WORTH_IT = 1 << 14  # values
_LARGEST_OFFSET = 30  # of a channel's mean, in its stds: past this the output shows the norm's own rounding


class Saved(NamedTuple):
    """Autograd holds these tensors too."""

    source: Tensor
    gains: Tensor
    shifts: Tensor
    means: Tensor
    scales: Tensor
    epsilon: float

    def output_again(self) -> Tensor:
        with torch.no_grad():
            return F.batch_norm(self.source, None, None, self.gains, self.shifts, True, eps=self.epsilon)


def could_measure(source: Tensor) -> bool:
    """PyTorch's kernel for this layout sums in float64. Those for channels-last and half precision do not."""
    shape = source.shape
    planes = len(shape) > 2 and shape[1] > 1 and shape.numel() >= max(_WORTH_IT, 2 * shape[0] * shape[1])
    return planes and source.is_cpu and source.dtype == torch.float32 and source.is_contiguous()


def saved_by(source: Tensor, output: Tensor, options: dict) -> Saved | None:
    """By a call of `F.batch_norm` in train mode."""
    node: Any = output.grad_fn
    if not ("eps" in options and could_measure(source) and is_plainly_saved(node, "result1")):
        return None
    means, gains, shifts = node._saved_result1, options["weight"], options["bias"]
    if not {type(gains), type(shifts)} <= {torch.nn.Parameter, type(None)}:  # a write to any other could go unseen
        return None
    gains = torch.ones_like(means) if gains is None else gains
    shifts = torch.zeros_like(means) if shifts is None else shifts
    return Saved(source, gains, shifts, means, node._saved_result2, options["eps"])


def moments_around(norms: Sequence[Saved]) -> list[tuple[moments.Pair | None, moments.Pair | None]]:
    """Before and after each norm, or None where only reading the tensor is exact."""
    widths = np.array([norm.source.shape[1] for norm in norms])
    starts = widths.cumsum() - widths
    vectors = zip(*((norm.gains, norm.shifts, norm.means, norm.scales) for norm in norms), strict=True)
    with torch.no_grad():
        joined = torch.cat([vector.flatten() for kind in vectors for vector in kind])
    _, shifts, means, _ = table = joined.numpy().astype(np.float64).reshape(4, -1)
    powers, shift_squares, mean_squares, precisions = table * table
    # Each channel's variance over variance plus epsilon. Far below 1, this subtraction has few digits left.
    shares = 1 - np.repeat([norm.epsilon for norm in norms], widths) * precisions
    passed = shares * powers
    columns = np.stack(
        (means, mean_squares + shares / precisions, shifts, shift_squares + passed, shares, passed, powers)
    )
    *sides, share, kept, power = np.add.reduceat(columns, starts, 1) / widths
    sound = np.logical_and.reduceat((precisions > 0) & (mean_squares * precisions < _LARGEST_OFFSET**2), starts)
    steady = sound & (share > 0.01) & (kept >= 0.01 * power)
    return [
        (_pair(row[:2], norm.source.numel()), _pair(row[2:], norm.source.numel())) if trusted else (None, None)
        for norm, row, trusted in zip(norms, np.transpose(sides).tolist(), steady, strict=True)
    ]


def _pair(averages: list[float], count: int) -> moments.Pair | None:
    mean, square = averages
    return moments.from_sums(mean * count, square * count, count) if square else (0.0, 0.0)  # behind a zero gain
