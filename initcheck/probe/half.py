"""Half-precision matrix products on a CPU that has no instructions for them.

PyTorch's fallback is many times slower than float32. The same product, accumulated in float32 and
rounded once, is what a GPU computes too.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from initcheck.probe.anatomy import Anatomy
from initcheck.probe.tensors import is_sharded

_WORTH_IT = 1 << 23  # parameters: the mode has a cost for every op, and a second to load
_PART = 1 << 21  # values widened at a time
_HALF = (torch.bfloat16, torch.float16)
_aten = torch.ops.aten


def quick_half_products(anatomy: Anatomy, autocast: torch.dtype | None) -> AbstractContextManager:
    if any(device.type != "cpu" for device in anatomy.devices):
        return nullcontext()
    sizes = [(autocast or p.dtype, p.numel()) for p in anatomy.parameters.values()]
    slow = any(sum(size for kind, size in sizes if kind == dtype) > _WORTH_IT and not _native(dtype) for dtype in _HALF)
    return WideProducts() if slow else nullcontext()


class WideProducts(TorchDispatchMode):
    def __torch_dispatch__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func in (_aten.mm.default, _aten.addmm.default) and not kwargs and args[-1].dtype in _HALF:
            *shift, left, right = args
            if (
                left.dtype == right.dtype
                and left.shape[1] == len(right)
                and left.layout == right.layout == torch.strided
                and not any(map(is_sharded, args))
            ):
                return _product(left, right, *shift)
        return func(*args, **(kwargs or {}))


def _product(left: Tensor, right: Tensor, shift: Tensor | None = None) -> Tensor:
    """In parts along the longer side, so that no weight or gradient is ever whole in float32."""
    result = left.new_empty(len(left), right.shape[1])
    out, added = result, None if shift is None else shift.expand_as(result)
    if len(left) < right.shape[1]:
        left, right, out, added = right.T, left.T, out.T, None if added is None else added.T
    wide, step = right.float(), max(1, _PART // max(*right.shape, 1))
    for start in range(0, len(left), step):
        rows = slice(start, start + step)
        part = left[rows].float() @ wide
        out[rows] = part if added is None else part + added[rows]
    return result


def _native(dtype: torch.dtype) -> bool:
    kind = "bf16" if dtype == torch.bfloat16 else "fp16"
    return torch.backends.mkldnn.is_available() and getattr(torch.ops.mkldnn, f"_is_mkldnn_{kind}_supported")()
