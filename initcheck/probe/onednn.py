"""Float32 products on oneDNN, which PyTorch's x86 builds use for convolutions only.

Their matrix products go to MKL, which runs at half the speed on AMD processors.
"""

import torch
from torch import Tensor

_WORTH_IT = 1 << 22  # multiplications: each new shape has a kernel compiled for it
_PRESENT = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")


def is_on() -> bool:
    return _PRESENT and bool(torch.backends.mkldnn.enabled)


def row_products(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right.T`."""
    if left.numel() * right.shape[0] < _WORTH_IT or not is_on():
        return left.mm(right.t())
    return torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")
