"""The mean and std on both sides of a batch norm, from the statistics that it saved for its backward pass."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from initcheck.probe import moments
from initcheck.probe.tensors import is_plainly_saved

_WORTH_IT = 1 << 17  # values
_LARGEST_OFFSET = 30  # of a channel's mean, in its stds: past this the output shows the norm's own rounding


def could_measure(source: Tensor) -> bool:
    """PyTorch's kernel for this layout sums in float64. Those for channels-last and half precision do not."""
    plain = source.numel() >= _WORTH_IT and source.is_cpu and source.dtype == torch.float32 and source.is_contiguous()
    return plain and source.ndim > 2 and source.shape[1] > 1 and source.shape[2:].numel() > 1


def moments_around(source: Tensor, output: Tensor, options: dict) -> tuple[moments.Pair | None, ...]:
    """Before and after a call of `F.batch_norm` in train mode. None where only reading the tensor is exact."""
    node: Any = output.grad_fn
    if not (could_measure(source) and "eps" in options and is_plainly_saved(node, "result1")):
        return None, None
    means, scales, gains, shifts = node._saved_result1, node._saved_result2, options["weight"], options["bias"]
    gains = torch.ones_like(means) if gains is None else gains
    shifts = torch.zeros_like(means) if shifts is None else shifts
    table = torch.stack((means, shifts, scales, gains)).numpy(force=True).astype(np.float64)
    mean_squares, shift_squares, precisions, powers = table * table
    # Each channel's variance over variance plus epsilon. Far below 1, this subtraction has few digits left.
    shares = 1 - options["eps"] * precisions
    columns = (*table[:2], mean_squares + shares / precisions, shift_squares + shares * powers, shares, powers)
    count, channels = source.numel(), len(shares)
    mean, shift, square_before, square_after, share, power = (np.add.reduce(columns, 1) / channels).tolist()
    steady = share > 0.01 and precisions.min() > 0 and shares.dot(powers) >= 0.01 * power * channels
    if not (steady and (mean_squares * precisions).max() < _LARGEST_OFFSET**2):
        return None, None
    before = moments.from_sums(mean * count, square_before * count, count)
    return before, moments.from_sums(shift * count, square_after * count, count)
