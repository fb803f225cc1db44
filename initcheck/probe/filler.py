"""Finding the values that `Watch` put in new memory, where nothing has overwritten them."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from initcheck.probe import moments, ops, samples
from initcheck.probe.sharded import whole
from initcheck.probe.tensors import tensors_among

BYTE = 255
_INDEX_TYPES = (torch.int32, torch.int64)  # in smaller types the maximum is an ordinary value
_FAR = 2**30  # still holds of the filler after some arithmetic


def shares(tensors: Mapping[str, Tensor]) -> dict[str, float]:
    """Of the values that still hold the filler, for each tensor that has any."""
    counts, sizes = {}, {}
    for name, tensor in tensors.items():
        if (marked := _marked(tensor)) is not None:
            counts[name], sizes[name] = marked.count_nonzero(), marked.numel()
    arrived = zip(counts, samples.arrays(list(counts.values())), strict=True)
    return {name: float(count) / sizes[name] for name, count in arrived if count}


class IndexGuard(TorchFunctionMode):
    """Raises where the filler would be used as an index. On a GPU that is an assert, which no later call survives."""

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        op, kwargs = ops.identify(func)[0], kwargs or {}
        if op in ops.INDEXING:
            for tensor in tensors_among(args[1:] if op.endswith("item") else args, kwargs):
                if tensor.dtype in _INDEX_TYPES and ((tensor > _FAR) | (tensor < -_FAR)).any():
                    raise IndexError(f"an index of {op} was never written")
        return func(*args, **kwargs)


def _marked(tensor: Tensor) -> Tensor | None:
    if nn.parameter.is_lazy(tensor) or not tensor.numel() or tensor.layout != torch.strided or tensor.is_meta:
        return None
    values = moments.real(whole(tensor))
    if values.is_floating_point():
        return values.isnan()
    if values.dtype == torch.bool:
        return values.view(torch.uint8) == BYTE
    return values == torch.iinfo(values.dtype).max if values.dtype in _INDEX_TYPES else None
