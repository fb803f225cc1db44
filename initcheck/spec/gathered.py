"""Letting code that was written for one process use the weights that initcheck has sharded.

FSDP lends a module a whole copy of its weights for its own `forward`, and then drops that copy. Models
also read weights from elsewhere, and write to them.
"""

import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage, nn
from torch.overrides import TorchFunctionMode

from initcheck.probe import ops
from initcheck.probe.tensors import is_sharded, map_tensors, tensors_among, tensors_in
from initcheck.schemes.draws import write

PARTS = ops.SELECTIONS | {"setitem"}  # DTensor gives a copy for these, so a write would be lost
_ABOUT_THE_PARAMETER = ops.METADATA | {"register_hook", "grad", "backward", "version"}
_KNOWS_SHARDS = ("torch.distributed", "torch.optim", "initcheck.")
MESH = "initcheck"  # a model that shards itself has a mesh of its own, and knows what it does


@contextmanager
def adapted(layer: nn.Module, own: Collection[nn.Parameter]) -> Iterator[None]:
    """Call `fully_shard` inside, so that these hooks run ahead of FSDP's."""
    keys = set(map(id, own))
    shards: dict[tuple[nn.Module, str], Tensor] = {}
    slots = [(m, name) for m in layer.modules() for name, p in m._parameters.items() if id(p) in keys]

    def before(module: nn.Module, args: tuple) -> None:
        shards.update({(m, name): p for m, name in slots if is_sharded(p := getattr(m, name))})

    def after(module: nn.Module, args: tuple, result: Any) -> Any:
        with torch._C.DisableTorchFunction():
            while shards:  # what `forward` wrote to the copy must reach the backward pass
                (holder, name), shard = shards.popitem()
                write(shard.data, getattr(holder, name).data)
        # An in-place op on a view drops the hook by which FSDP gathers the weights for the backward pass.
        if any(tensor._base is not None for tensor in tensors_in(result)):
            return map_tensors(lambda tensor: tensor if tensor._base is None else tensor.clone(), result)
        return None

    layer.register_forward_hook(after)
    yield
    layer.register_forward_pre_hook(before, prepend=True)


class GatheredOnUse(TorchFunctionMode):
    """The model's code gets whole tensors, and what it writes to them goes back to the shards."""

    def __init__(self, only: Collection[str] | None = None) -> None:
        super().__init__()
        self._only = only
        self._sources: WeakKeyDictionary[UntypedStorage, tuple[Tensor, tuple]] = WeakKeyDictionary()

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        (op, writes), kwargs, given = ops.identify(func), kwargs or {}, args
        if op in _ABOUT_THE_PARAMETER:
            return func(*args, **kwargs)
        if op == "set":
            assigns_whole = writes and _is_ours(args[0]) and not is_sharded(args[1])
            return write(args[0].data, args[1].detach()) if assigns_whole else func(*args)
        if self._needs_whole(op, tensors_among(args, kwargs)):
            args, kwargs = map_tensors(self._gathered, (args, kwargs))
        result = func(*args, **kwargs)
        for tensor in ops.written_by(op, writes, args, kwargs):
            if type(tensor) is Tensor and tensor.layout == torch.strided:
                self._write_back(tensor)
        return given[0] if writes and args and result is args[0] else result

    def _needs_whole(self, op: str, operands: list[Tensor]) -> bool:
        if not any(map(_is_ours, operands)):
            return False
        mixed = any(tensor.ndim and not is_sharded(tensor) for tensor in operands)
        return mixed or ((self._only is None or op in self._only) and _is_from_the_model(sys._getframe(1)))

    def _gathered(self, tensor: Any) -> Tensor:
        if not _is_ours(tensor):
            return tensor
        whole = tensor.full_tensor()
        self._sources[whole.untyped_storage()] = (tensor, (whole.shape, whole.stride(), whole.storage_offset()))
        return whole

    def _write_back(self, written: Tensor) -> None:
        if source := self._sources.get(written.untyped_storage()):
            write(source[0].data, written.detach().as_strided(*source[1]))


def _is_ours(tensor: Any) -> bool:
    return is_sharded(tensor) and tensor.device_mesh.mesh_dim_names == (MESH,)


def _is_from_the_model(frame: FrameType | None) -> bool:
    while frame:
        module, function = frame.f_globals.get("__name__", ""), frame.f_code.co_name
        if function != "__torch_function__":
            if module.startswith(_KNOWS_SHARDS):
                return False
            if function == "forward" or not module.startswith("torch."):
                return True
        frame = frame.f_back
    return False
