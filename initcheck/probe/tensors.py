"""Finding and replacing the tensors inside nested inputs and outputs."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.nn.utils.rnn import PackedSequence

_LEAVES = {int, float, bool, str, type(None)}
# Inside `torch.vmap` and `torch.func.grad`, tensors are stand-ins that cannot be measured or kept.
is_transformed = torch._C._are_functorch_transforms_active


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    return tensors_among(_parts(value), {})


def tensors_among(args: Iterable, kwargs: dict) -> list[Tensor]:
    found: list[Tensor] = []
    for part in (*args, *kwargs.values()) if kwargs else args:
        if type(part) not in _LEAVES:
            found += [part] if isinstance(part, Tensor) else tensors_in(part)
    return found


def is_float(tensor: Tensor) -> bool:
    return (tensor.is_floating_point() or tensor.is_complex()) and tensor.numel() > 0


def dense_bytes(tensor: Tensor) -> int:
    """`nbytes`, which a sparse tensor refuses."""
    return tensor.numel() * tensor.itemsize


def is_sharded(tensor: Tensor) -> bool:
    """A DTensor, known without importing the class."""
    return hasattr(tensor, "full_tensor")


def floats_in(value: Any) -> list[Tensor]:
    return list(filter(is_float, tensors_in(value)))


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    """A copy of `value` with every tensor changed."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, PackedSequence):  # its lengths must stay on the CPU
        return PackedSequence(change(value.data), value.batch_sizes, *map_tensors(change, value[2:]))
    if isinstance(value, tuple | list):
        parts = [map_tensors(change, part) for part in value]
        return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)
    if isinstance(value, frozendict):
        return type(value)({key: map_tensors(change, part) for key, part in value.items()})
    if isinstance(value, MutableMapping):
        changed = copy.copy(value)
        for key, part in value.items():
            changed[key] = map_tensors(change, part)
        return changed
    if _is_dataclass(value):
        changed = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(changed, field.name, map_tensors(change, getattr(value, field.name)))
        return changed
    return value


def address(tensor: Tensor) -> int:
    """Of its first value, or 0 where it has no memory of its own."""
    return tensor.data_ptr() if type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided else 0


def is_plainly_saved(node: Any, name: str) -> bool:
    """Whether what autograd saved can be read at no cost. Under a checkpoint, reading would rerun the block."""
    return (saved := getattr(node, f"_raw_saved_{name}", None)) is not None and saved.unpack_hook is None


def _parts(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return value
    if isinstance(value, Mapping):
        return value.values()
    if isinstance(value, Distribution):
        return vars(value).values()
    if _is_dataclass(value):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return ()


def _is_dataclass(value: Any) -> bool:
    return hasattr(type(value), "__dataclass_fields__")
