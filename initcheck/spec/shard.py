"""Sharding a spec's model over the processes that torchrun started, with PyTorch's FSDP2."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
lazy from torch.distributed.device_mesh import init_device_mesh
lazy from torch.distributed.fsdp import fully_shard

from initcheck.probe.state import seeded
from initcheck.probe.tensors import is_sharded
from initcheck.spec import gathered

# The most that is gathered at once, as a share of the model.
_BLOCK_SHARE, _ROOT_SHARE = 1 / 8, 1 / 3
_SMALL = 1 << 24  # values, which are never worth splitting
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def world_size() -> int:
    return dist.get_world_size()


def is_first() -> bool:
    return dist.get_rank() == 0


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
    """Each block of a list is gathered on its own. So are other parts, if the root would hold too much."""
    if any(map(is_sharded, model.parameters())):  # by its factory
        return
    total = _size(model)
    parts = dict(_parts(model, total * _BLOCK_SHARE, _uses(model)))
    blocks = [part for part, is_block in parts.items() if is_block]
    crowded = total - sum(map(_size, blocks)) > max(total * _ROOT_SHARE, _SMALL)
    for unit in [*(parts if crowded else blocks), model]:
        shard_layer(unit, device)


def shard_layer(layer: nn.Module, device: torch.device) -> None:
    if not any(True for _ in layer.parameters()):
        return
    own = [p for p in layer.parameters() if not is_sharded(p)]
    fit = _shardable(layer, own)
    replicated = set(own) - set(fit)
    for parameter in replicated:
        if not parameter.is_meta:
            parameter.data = parameter.data.to(device)
    for parameter in fit:
        if not parameter.is_contiguous():
            parameter.data = parameter.data.contiguous()
    for module in layer.modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            module.sparse = False  # FSDP needs the same gradient in dense form
        elif isinstance(module, nn.RNNBase):  # cuDNN would move the weights to memory that FSDP never fills again
            module.flatten_parameters = lambda: None  # type: ignore[method-assign]
    with gathered.adapted(layer, fit):
        unit = fully_shard(layer, mesh=_mesh(device.type), reshard_after_forward=True, ignored_params=replicated)
    if device.type != "cpu":  # or FSDP reads the shards on a stream of its own, ahead of what `forward` writes to them
        unit._set_unshard_async_op(True)


def _shardable(layer: nn.Module, own: list[nn.Parameter]) -> list[nn.Parameter]:
    """FSDP takes no scalar, nothing lazy, and only one dtype at a time."""
    fit = [p for p in own if not nn.parameter.is_lazy(p) and p.ndim]
    dtype = max(fit, key=Tensor.numel).dtype if fit else None
    return [p for p in fit if p.dtype == dtype]


def _parts(module: nn.Module, limit: float, uses: Counter[int]) -> Iterator[tuple[nn.Module, bool]]:
    """What could be gathered on its own, and whether it is a block of a list. Ties stay with the root."""
    for child in module.children():
        block = isinstance(module, nn.ModuleList | nn.Sequential) and not isinstance(child, _CONTAINERS)
        fits = _size(child) <= max(limit, _SMALL * block) and not isinstance(child, _CONTAINERS)
        divisible = any(_size(part) for name, part in child.named_children() if name != "parametrizations")
        runs = type(child).forward is not nn.Module.forward
        if runs and (fits or not divisible) and all(uses[key] == count for key, count in _uses(child).items()):
            yield child, block
        elif divisible:
            yield from _parts(child, limit, uses)


def _uses(module: nn.Module) -> Counter[int]:
    return Counter(id(p) for _, p in module.named_parameters(remove_duplicate=False))


def _size(module: nn.Module) -> int:
    return sum(p.numel() for p in module.parameters() if not nn.parameter.is_lazy(p))


@cache
def _mesh(device_type: str) -> Any:
    return init_device_mesh(device_type, (world_size(),), mesh_dim_names=(gathered.MESH,))
