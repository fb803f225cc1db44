"""Global figures for a model that is sharded with FSDP2 or replicated with DDP."""

import math
import sys
from collections import defaultdict
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from initcheck.probe import moments, samples
from initcheck.probe.anatomy import Anatomy
from initcheck.probe.tensors import is_sharded
from initcheck.record import Layer, Loss, Parameter, Pass, Ranks


def whole(tensor: Any) -> Tensor:
    """All of one tensor, gathered if it is sharded."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def own_part(parameter: Any, values: Any) -> Tensor:
    """This rank's shard of a parameter's values or gradient, or all of them if it is not sharded."""
    values = values.detach()
    return values.redistribute(placements=parameter.placements).to_local() if is_sharded(values) else values


def average_replicated_gradients(anatomy: Anatomy) -> None:
    """Over the ranks, as training would. FSDP has done that for its shards."""
    if not anatomy.distributed:
        return
    replicas = {name: p for name, p in anatomy.parameters.items() if not is_sharded(p)}
    reached = set().union(*from_all(anatomy, {name for name, p in replicas.items() if p.grad is not None}))
    for name in sorted(reached):  # one rank's batch may reach a weight that another's does not
        parameter = replicas[name]
        gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        dist.all_reduce(gradient)
        parameter.grad = gradient.div_(dist.get_world_size())


def joined_norms(anatomy: Anatomy, own: dict[str, float]) -> dict[str, float]:
    """The norms of whole tensors, from those of each rank's parts of the parameters or their gradients."""
    if not anatomy.distributed:
        return own
    parts: dict[str, dict[tuple[int, ...], float]] = defaultdict(dict)
    for found in from_all(
        anatomy, [(name, _shard_index(anatomy.parameters[name]), norm) for name, norm in own.items()]
    ):
        for name, index, norm in found:
            parts[name][index] = norm
    return {name: math.hypot(*shards.values()) for name, shards in parts.items()}


def release(anatomy: Anatomy) -> None:
    """FSDP keeps the root's weights gathered after a forward pass that has no backward."""
    if anatomy.distributed and (fsdp := sys.modules.get("torch.distributed.fsdp")):
        for module in anatomy.modules.values():
            if isinstance(module, fsdp.FSDPModule):
                module.reshard()


def from_all(anatomy: Anatomy, value: Any) -> list[Any]:
    values = [None] * dist.get_world_size()
    with torch.accelerator.device_index(anatomy.device.index):  # NCCL sends objects through the current device
        dist.all_gather_object(values, value)
    return values


def pooled(anatomy: Anatomy, seen: Pass, loss: Loss) -> tuple[Pass, Loss]:
    """The figures of all the ranks' batches taken as one, and the same on every rank."""
    if not anatomy.distributed:
        return seen, loss
    passes, losses = zip(*from_all(anatomy, (seen, loss)), strict=True)
    first = passes[0]
    names = [[layer.name for layer in each.layers] for each in passes]
    if len(set(map(_batch_print, passes))) == 1 or names.count(names[0]) < len(names):
        return first, losses[0]
    layers = tuple(map(_pooled_layer, zip(*(each.layers for each in passes), strict=True)))
    value = None if loss.value is None else sum(each.value for each in losses) / len(losses)
    return first._replace(layers=layers), losses[0]._replace(value=value)


def _batch_print(seen: Pass) -> str:
    """From the layers where the batch enters. Further on, a GPU's rounding differs from rank to rank."""
    layers = seen.layers
    first = [layer for layer in layers if layer.from_input and not any(layers[p].from_input for p in layer.parents)]
    return repr([(layer.mean, layer.std) for layer in first or layers])


def _pooled_layer(parts: tuple[Layer, ...]) -> Layer:
    if not parts[0].from_input:
        return parts[0]
    counted = [(math.prod(part.shape), part) for part in parts]
    count = sum(size for size, _ in counted)
    mean = sum(size * part.mean for size, part in counted) / count
    squares = sum((size - 1) * part.std**2 + size * (part.mean - mean) ** 2 for size, part in counted)
    norms = [part.grad_norm for part in parts if part.grad_norm is not None]
    grad_norm = math.hypot(*norms) / len(parts) if norms else None
    return parts[0]._replace(mean=mean, std=math.sqrt(squares / (count - 1)), grad_norm=grad_norm)


def compare_ranks(anatomy: Anatomy, parameters: dict[str, Parameter]) -> Ranks:
    """Shards should differ between ranks, and replicas should not."""
    prints = from_all(anatomy, _fingerprints(anatomy))
    places = from_all(anatomy, {name: _shard_index(tensor) for name, tensor in anatomy.parameters.items()})
    twins, split = [], []
    for name, parameter in parameters.items():
        held = {(place[name], found[name]) for place, found in zip(places, prints, strict=True) if found[name]}
        shards = {index for index, _ in held}
        if len(held) > len(shards):
            split.append(name)
        elif len({found for _, found in held}) < len(shards) and parameter.use.job in (
            "matrix",
            "recurrent",
            "embedding",
        ):
            twins += [] if parameter.constant else [name]
    return Ranks(len(prints), tuple(twins), tuple(split))


def _fingerprints(anatomy: Anatomy) -> dict[str, bytes]:
    """The first values and the sum of this rank's part of each parameter. Empty where it has no finite ones."""
    parts = (moments.real(own_part(p, p)).flatten() for p in anatomy.parameters.values())
    taken = samples.arrays([torch.cat([part[:16].float(), part.sum(dtype=torch.float32)[None]]) for part in parts])
    prints = (values.tobytes() if len(values) > 1 and math.isfinite(values[-1]) else b"" for values in taken)
    return dict(zip(anatomy.parameters, prints, strict=True))


def _shard_index(tensor: Any) -> tuple[int, ...]:
    if not is_sharded(tensor):
        return ()
    coordinates = tensor.device_mesh.get_coordinate()
    return tuple(at for at, how in zip(coordinates, tensor.placements, strict=True) if not how.is_replicate())
