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
    means, scales = _array(node._saved_result1), _array(node._saved_result2)
    gains = np.ones_like(means) if options["weight"] is None else _array(options["weight"])
    shifts = np.zeros_like(means) if options["bias"] is None else _array(options["bias"])
    # Each channel's variance over variance plus epsilon. Far below 1, this subtraction has few digits left.
    shares = 1 - options["eps"] * scales**2
    powers = gains**2
    if not ((shares * powers).sum() >= 0.01 * powers.sum() and shares.mean() > 0.01):
        return None, None
    if not np.abs(means * scales).max() < _LARGEST_OFFSET:
        return None, None
    before = _pooled(means, shares / scales**2, source.numel())
    after = _pooled(shifts, shares * powers, source.numel())
    return before, after


def _pooled(means: np.ndarray, variances: np.ndarray, count: int) -> moments.Pair | None:
    each = count / len(means)
    return moments.from_sums(float(means.sum()) * each, float((variances + means**2).sum()) * each, count)


def _array(vector: Tensor) -> np.ndarray:
    return vector.detach().double().numpy()
