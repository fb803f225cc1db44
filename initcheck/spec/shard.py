"""Sharding a spec's model over the processes that torchrun started, with PyTorch's FSDP2."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from initcheck.probe import ops
from initcheck.probe.sharded import whole
from initcheck.probe.state import seeded
from initcheck.probe.tensors import is_sharded, map_tensors, tensors_among, tensors_in

_LARGEST_SHARE = 1 / 8  # of the model, that is gathered at once
_SMALL_BLOCK = 1 << 24  # values
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def world_size() -> int:
    return dist.get_world_size()


@contextmanager
def drawing_apart(model: nn.Module, seed: int, device: torch.device) -> Iterator[None]:
    """On a GPU, DTensor offsets one shared seed for each shard. On a CPU each rank needs its own."""
    apart = device.type == "cpu"
    with seeded(seed + apart * 1_000_003 * dist.get_rank(), device):
        yield
    for tensor in (*model.parameters(), *model.buffers()) if apart else ():  # replicas must not differ by our doing
        if not (is_sharded(tensor) or nn.parameter.is_lazy(tensor)) and tensor.is_floating_point():
            tensor.data = tensor.data.contiguous()
            dist.broadcast(tensor.data, 0)


def shard_model(model: nn.Module, device: torch.device) -> None:
    """A model that its factory has sharded stays as it is."""
    if not any(map(is_sharded, model.parameters())):
        for unit in [*_units(model, _size(model) * _LARGEST_SHARE, _uses(model)), model]:
            shard_layer(unit, device)


def shard_layer(layer: nn.Module, device: torch.device) -> None:
    from torch.distributed.fsdp import fully_shard

    if not any(True for _ in layer.parameters()):
        return
    own = [p for p in layer.parameters() if not is_sharded(p)]
    # FSDP takes neither a scalar nor two dtypes at once, and needs a shape. Those stay whole on every rank.
    fit = [p for p in own if not nn.parameter.is_lazy(p) and p.ndim]
    dtype = max(fit, key=Tensor.numel).dtype if fit else None
    fit = [p for p in fit if p.dtype == dtype]
    replicated = set(own) - set(fit)
    for parameter in replicated:
        if not parameter.is_meta:
            parameter.data = parameter.data.to(device)
    for parameter in fit:
        if not parameter.is_contiguous():
            parameter.data = parameter.data.contiguous()
    layer.register_forward_hook(_without_views)
    fully_shard(layer, mesh=_mesh(device.type), reshard_after_forward=True, ignored_params=replicated)


class GatheredOnUse(TorchFunctionMode):
    """FSDP gathers a module's weights only for that module's own `forward`, and models also read them elsewhere."""

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if len({is_sharded(tensor) for tensor in tensors_among(args, kwargs) if tensor.ndim}) > 1:
            op, writes = ops.identify(func)
            if op != "set" and not any(map(is_sharded, ops.written_by(op, writes, args, kwargs))):
                args, kwargs = map_tensors(whole, (args, kwargs))
        return func(*args, **kwargs)


def _units(module: nn.Module, limit: float, uses: Counter[int]) -> Iterator[nn.Module]:
    """What is gathered on its own: blocks, and the parts of any that is too large. Ties stay with the root."""
    for child in module.children():
        block = isinstance(module, _CONTAINERS) and not isinstance(child, _CONTAINERS)
        fits = _size(child) <= max(limit, _SMALL_BLOCK * block)
        has_parts = any(_size(part) for name, part in child.named_children() if name != "parametrizations")
        runs = type(child).forward is not nn.Module.forward
        if runs and (fits or not has_parts) and all(uses[key] == count for key, count in _uses(child).items()):
            yield child
        elif has_parts:
            yield from _units(child, limit, uses)


def _uses(module: nn.Module) -> Counter[int]:
    return Counter(id(p) for _, p in module.named_parameters(remove_duplicate=False))


def _size(module: nn.Module) -> int:
    return sum(p.numel() for p in module.parameters() if not nn.parameter.is_lazy(p))


def _without_views(module: nn.Module, args: tuple, result: Any) -> Any:
    """An in-place op on a view drops the hook by which FSDP gathers the weights for the backward pass."""
    if any(tensor._base is not None for tensor in tensors_in(result)):
        return map_tensors(lambda tensor: tensor if tensor._base is None else tensor.clone(), result)
    return None


@cache
def _mesh(device_type: str) -> Any:
    from torch.distributed.device_mesh import init_device_mesh

    return init_device_mesh(device_type, (world_size(),))
