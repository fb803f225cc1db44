"""Sharding a spec's model over the processes that torchrun started, with PyTorch's FSDP2."""

from collections import Counter
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import nn


def world_size() -> int:
    return dist.get_world_size()


def rank_seed(seed: int, device: torch.device) -> int:
    """On a GPU, DTensor offsets one shared seed for each shard. On a CPU each rank needs its own."""
    return seed if device.type == "cuda" else seed + 1_000_003 * dist.get_rank()


def shard_layer(layer: nn.Module, device: torch.device) -> None:
    from torch.distributed.fsdp import fully_shard

    if any(True for _ in layer.parameters()):
        fully_shard(layer, mesh=_mesh(device.type), reshard_after_forward=True)


def shard_model(model: nn.Module, device: torch.device) -> None:
    """Each block of a list is gathered on its own. What blocks share stays with the root."""
    uses = Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))
    pending = [model]
    while pending:
        module = pending.pop()
        for child in module.children():
            listed = isinstance(module, nn.ModuleList | nn.Sequential)
            container = isinstance(child, nn.ModuleList | nn.ModuleDict | nn.Sequential)
            if listed and not container and all(uses[id(p)] == 1 for p in child.parameters()):
                shard_layer(child, device)
            else:
                pending.append(child)
    shard_layer(model, device)


@cache
def _mesh(device_type: str) -> Any:
    from torch.distributed.device_mesh import init_device_mesh

    return init_device_mesh(device_type, (world_size(),))
