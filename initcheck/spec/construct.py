"""Making a spec's module, with each weight in its dtype and on its device."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from initcheck import memory, progress
from initcheck.errors import InitcheckError
from initcheck.probe.anatomy import unwrapped
from initcheck.probe.tensors import dense_bytes, tensors_in
from initcheck.probe.watch import Watch
from initcheck.spec import batch as batches
from initcheck.spec import imports, layers, libraries, shard
from initcheck.spec.batch import about_the_batch
from initcheck.spec.load import Source

_LARGE = memory.GIB


class NeedsOneDevice(InitcheckError):
    """A constructor failed after some of its weights had left the CPU, and may work if none does."""


def from_code(source: Source, host: torch.device) -> nn.Module:
    spec, dtype = source.spec, _dtype(source)
    with torch.device("meta") if spec.model.meta else _placed_as_built(host, dtype):
        if spec.model.factory:
            made = imports.call(spec.model.factory, spec.model.args, source)
        elif spec.model.timm:
            made = libraries.from_timm(source)
        elif spec.model.hydra:
            made = libraries.from_hydra(source)
        else:
            made = libraries.from_transformers(source)
    model = unwrapped(as_model(made, spec.model.factory or "the config"))
    if dtype and not spec.model.transformers:
        model.to(dtype)
    return model


def from_layers(source: Source, device: torch.device, batch: Any, watch: Watch, sharded: bool) -> nn.Module:
    spec, dtype = source.spec, _dtype(source)
    if batch is not None:
        with about_the_batch(source):
            first = tensors_in(batches.split_batch(source, batch, nn.Identity())[:2])[0]
        tokens = None if first.is_floating_point() else (spec.input and spec.input.tokens) or int(first.max()) + 1
        shape = tuple(first.shape)
    elif spec.input is None or spec.inputs or not spec.input.model_fields_set - {"value"}:
        raise InitcheckError("a `layers` model takes one `input` with a shape, as in input: {shape: [784]}")
    else:
        shape, tokens = (batches.batch_size(spec), *spec.input.shape), spec.input.tokens
    planner = layers.Planner(source)
    flow = layers.Flow(shape, torch.int64 if tokens else torch.float32, tokens)
    planned, _ = planner.plan(spec.model.layers, flow, ("model", "layers"))
    if device.type == "cpu":
        values = planner.parameters / (shard.world_size() if sharded else 1) + planner.activations
        memory.require(values * (dtype or torch.float32).itemsize, memory.available(), "the layers")

    def made(layer: nn.Module, line: int | None) -> None:
        if line and source.file:
            watch.origins[layer] = (str(source.file), line)
        if device.type != "cpu" or dtype:
            layer.to(device, dtype)
        if sharded:
            shard.shard_layer(layer, device)

    watch.finds_origins = False
    model = layers.assemble(planned, made)
    if sharded:
        shard.shard_layer(model, device)
    return model


def allocate(model: nn.Module, device: torch.device, *, sharded: bool) -> None:
    if device.type == "cpu" and not sharded:
        memory.require(sum(map(dense_bytes, model.parameters())), memory.available(), "the weights")
    model.to_empty(device=device)


def move(model: nn.Module, device: torch.device) -> None:
    if not any(p.is_meta for p in model.parameters()):  # the probe says what to do about those
        model.to(device)


def as_model(made: Any, maker: str) -> nn.Module:
    if not isinstance(made, nn.Module):
        raise InitcheckError(f"{maker} should return an nn.Module, but returned {type(made).__name__}")
    return made


@contextmanager
def _placed_as_built(device: torch.device, dtype: torch.dtype | None) -> Iterator[None]:
    """Past 1 GiB each new weight goes to its device and dtype at once, so no second copy ever exists.

    Smaller models are built in float32 on the CPU, and so have the same weights on every device.
    """
    total, free, moved = 0, memory.available(), False
    counted: dict[tuple[int, str], int] = {}

    def place(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        nonlocal total, moved
        if nn.parameter.is_lazy(parameter) or parameter.is_meta:
            return
        if total + dense_bytes(parameter) > _LARGE and parameter.is_floating_point():
            moved |= parameter.device != device
            parameter.data = parameter.data.to(device, dtype)
        total += dense_bytes(parameter) - counted.get((id(module), name), 0)
        counted[id(module), name] = dense_bytes(parameter)
        progress.update("building the model,", f"{total / memory.GIB:.1f} GiB so far")
        if device.type == "cpu" and total > free / 2:  # some of the total may have been freed again
            memory.require(_LARGE / 2, memory.available(), "the remaining weights")

    handle = nn.modules.module.register_module_parameter_registration_hook(place)
    try:
        with nullcontext() if device.type == "cpu" else _AllocatedOn(device, once=lambda: moved):
            yield
    except Exception as error:
        if moved and "out of memory" not in str(error):
            raise NeedsOneDevice(str(error)) from error
        raise
    finally:
        handle.remove()


class _AllocatedOn(TorchFunctionMode):
    """Spares the weights of PyTorch's own layers a trip through the CPU's memory. They ask for `device=None`."""

    def __init__(self, device: torch.device, once: Callable[[], bool]) -> None:
        super().__init__()
        self._device, self._once = device, once

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.empty and kwargs.get("device", "") is None and self._once() and torch.empty(0).is_cpu:
            kwargs = kwargs | {"device": self._device}
        return func(*args, **kwargs)


def _dtype(source: Source) -> torch.dtype | None:
    return getattr(torch, source.spec.dtype) if source.spec.dtype else None
