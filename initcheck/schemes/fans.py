"""How many inputs reach one output of a layer, and how many outputs one input reaches."""

import math
from collections.abc import Sequence


def convolution_fans(
    shape: Sequence[int], groups: int, stride: int | Sequence[int], transposed: bool
) -> tuple[float, float]:
    """`torch.nn.init` ignores groups, and swaps a transposed convolution's fans and ignores its stride."""
    kernel = math.prod(shape[2:])
    if not transposed:
        return shape[1] * kernel, shape[0] // groups * kernel
    strides = stride ** (len(shape) - 2) if isinstance(stride, int) else math.prod(stride)
    return shape[0] // groups * max(kernel / strides, 1), shape[1] * kernel
