"""From a spec to a model, in this order: build, shard, `to_empty`, `setup`, checkpoint, LoRA, `init`."""

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from initcheck import memory, progress
from initcheck.errors import InitcheckError, describe, nearest
from initcheck.examine import Case
from initcheck.probe import materialized
from initcheck.probe.anatomy import Anatomy, unwrapped
from initcheck.probe.state import seeded
from initcheck.probe.tensors import tensors_in
from initcheck.probe.watch import Watch
from initcheck.record import Build
from initcheck.schemes.apply import apply_rules
from initcheck.spec import batch as batches
from initcheck.spec import gathered, imports, layers, libraries, shard
from initcheck.spec.checkpoint import load_checkpoint
from initcheck.spec.load import Source
from initcheck.spec.spread import CannotSpread, Spread

_LARGE = memory.GIB


class Built(NamedTuple):
    case: Case
    source: Source  # with what the model's library told about inputs and loss


def find_device(name: str) -> torch.device:
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise InitcheckError(f"unknown device {name!r}. Use cpu, cuda, cuda:N or mps.") from error
    if device.type not in ("cpu", "cuda", "mps"):
        raise InitcheckError(f"unsupported device {name!r}. Use cpu, cuda, cuda:N or mps.")
    if device.type == "cpu":
        return torch.device("cpu")
    count = torch.get_device_module(device).device_count()
    if (device.index or 0) >= count:
        raise InitcheckError(f"device {name} is not available: PyTorch finds {count or 'no'} {device.type} GPU here")
    return torch.device(device.type, device.index or 0)


def build(source: Source, device: torch.device, *, sharded: bool = False, needs_inputs: bool = True) -> Built:
    """Call it, and use the model, inside `imports.user_code`."""
    if sharded and not (source.spec.model.layers or source.spec.model.meta):
        with suppress(CannotSpread):
            return _build(source, device, sharded, Spread(), needs_inputs)
        if shard.is_first():
            print("The factory does not let its weights be spread, so each rank builds them whole.", file=sys.stderr)
        gc.collect()
    return _build(source, device, sharded, None, needs_inputs)


def _build(source: Source, device: torch.device, sharded: bool, spread: Spread | None, needs_inputs: bool) -> Built:
    spec, watch = source.spec, Watch()
    # peft copies and reworks the layers that it adapts, which it cannot do to shards.
    shards_last = sharded and spec.model.lora is not None and not (spec.model.layers or spec.model.meta)
    shard_now = partial(_shard, device=device, watch=watch, spread=spread)
    progress.update("building the model")
    with about_the_batch(source), seeded(spec.seed, device):
        batch = batches.read_batch(source) if spec.data else None
    with seeded(spec.seed, device), spread.building() if spread else nullcontext(), watch.watching():
        with _stage("building the model"):
            if spec.model.layers:
                model = _from_layers(source, device, batch, watch, sharded)
            else:
                model = _construct(source, torch.device("cpu") if sharded else device)
                if sharded and not shards_last:
                    shard_now(model)
                model = _placed(model, device, meta=spec.model.meta, sharded=sharded)
        with ExitStack() as stack:
            if sharded and spec.model.setup and not shards_last:
                stack.enter_context(shard.drawing_apart(model, spec.seed, device))
                if not spec.model.meta:  # with it, training too would lose a write to part of a shard
                    stack.enter_context(gathered.GatheredOnUse(gathered.PARTS))
            _set_up(model, spec.model.setup)
        if spec.model.checkpoint:
            progress.update("loading the checkpoint")
            for tensor in load_checkpoint(model, source.path(spec.model.checkpoint), spec.model.fresh):
                watch.note_loaded(tensor)
        if spec.model.lora is not None:
            with _stage("adding LoRA"), gathered.GatheredOnUse() if sharded and not shards_last else nullcontext():
                model = libraries.with_lora(model, spec.model.lora)
        if shards_last:
            with _stage("sharding the model"):
                shard_now(model)
    _freeze(model, spec.model.freeze)
    source = _completed(source, model, batch, needs_inputs)
    with about_the_batch(source):
        task = batches.make_task(source, model, batch)
    with gathered.GatheredOnUse() if sharded else nullcontext():
        anatomy = materialized(model, task)
    apply_rules(anatomy.model, spec.init, spec.seed, watch.loaded(anatomy))
    case = Case(
        model, task, watch.summary(anatomy), source.name, spec.thresholds, spec.ignore, spec.optimizer.model_dump()
    )
    return Built(case, source)


def watched(factory: Callable[[], Any], seed: int) -> tuple[nn.Module, Build]:
    """Builds a model from a function, so that memory which nothing wrote is found for certain."""
    watch = Watch()
    with seeded(seed, torch.device("cpu")), watch.watching(), _stage("building the model"):
        model = _as_model(factory(), getattr(factory, "__name__", "the function"))
    return model, watch.summary(Anatomy(model))


def _dtype(source: Source) -> torch.dtype | None:
    return getattr(torch, source.spec.dtype) if source.spec.dtype else None


def _construct(source: Source, host: torch.device) -> nn.Module:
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
    model = unwrapped(_as_model(made, spec.model.factory or "the config"))
    if dtype and not spec.model.transformers:
        model.to(dtype)
    return model


def _shard(model: nn.Module, device: torch.device, watch: Watch, spread: Spread | None) -> None:
    loaded = watch.loaded(Anatomy(model))
    with spread.handing_over() if spread else nullcontext():
        shard.shard_model(model, device)
    for name in loaded:  # each is a new object now
        watch.note_loaded(model.get_parameter(name))


def _placed(model: nn.Module, device: torch.device, *, meta: bool, sharded: bool) -> nn.Module:
    if meta:
        if device.type == "cpu" and not sharded:
            memory.require(sum(p.nbytes for p in model.parameters()), memory.available(), "the weights")
        return model.to_empty(device=device)
    return model if sharded or any(p.is_meta for p in model.parameters()) else model.to(device)


def _from_layers(source: Source, device: torch.device, batch: Any, watch: Watch, sharded: bool) -> nn.Module:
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


@contextmanager
def _placed_as_built(device: torch.device, dtype: torch.dtype | None) -> Iterator[None]:
    """Past 1 GiB each new weight goes to its device and dtype at once, so no second copy ever exists.

    Smaller models are built in float32 on the CPU, and so have the same weights on every device.
    """
    total, free = 0, memory.available()
    counted: dict[tuple[int, str], int] = {}

    def place(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        nonlocal total
        if nn.parameter.is_lazy(parameter) or parameter.is_meta:
            return
        if total + parameter.nbytes > _LARGE and parameter.is_floating_point():
            parameter.data = parameter.data.to(device, dtype)
        total += parameter.nbytes - counted.get((id(module), name), 0)
        counted[id(module), name] = parameter.nbytes
        progress.update("building the model,", f"{total / memory.GIB:.1f} GiB so far")
        if device.type == "cpu" and total > free / 2:  # some of the total may have been freed again
            memory.require(_LARGE / 2, memory.available(), "the remaining weights")

    handle = nn.modules.module.register_module_parameter_registration_hook(place)
    try:
        yield
    finally:
        handle.remove()


def _as_model(made: Any, maker: str) -> nn.Module:
    if not isinstance(made, nn.Module):
        raise InitcheckError(f"{maker} should return an nn.Module, but returned {type(made).__name__}")
    return made


def _set_up(model: nn.Module, methods: list[str]) -> None:
    for name in methods:
        if not callable(method := getattr(model, name, None)):
            raise InitcheckError(f"setup: the model has no method {name!r}.{nearest(name, dir(model))}")
        progress.update("calling", name)
        with _stage(f"setup: {name}()"), torch.no_grad():
            method()


def _freeze(model: nn.Module, patterns: list[str]) -> None:
    for pattern in patterns:
        chosen = [p for name, p in model.named_parameters(remove_duplicate=False) if fnmatchcase(name, pattern)]
        if not chosen:
            raise InitcheckError(f"model.freeze: {pattern!r} matches no parameter")
        for parameter in chosen:
            parameter.requires_grad_(False)


def _completed(source: Source, model: nn.Module, batch: Any, needs_inputs: bool) -> Source:
    """Adds what the model's library tells and the spec leaves out."""
    spec, told = source.spec, libraries.told_by_library(model)
    fed = bool(spec.input or spec.inputs or spec.data)
    changes = {} if fed else {key: value for key, value in told.items() if key != "loss"}
    if needs_inputs and not (fed or changes):
        raise InitcheckError(
            "nothing says what the model takes. Give `input` or `data`, or a flag such as --input 3x224x224."
        )
    if "loss" not in spec.model_fields_set:
        if "inputs" in told and isinstance(batch, dict) and "labels" in batch:
            changes["loss"] = {"output": "loss"}
        elif "loss" in told and not (fed and spec.model.factory and source.file):
            changes["loss"] = told["loss"]
        elif isinstance(batch, list | tuple | dict) and hasattr(model, "configure_optimizers"):
            changes["loss"] = {"step": "training_step"}
    return source.changed(changes) if changes else source


@contextmanager
def _stage(name: str) -> Iterator[None]:
    try:
        yield
    except InitcheckError:
        raise
    except (Exception, SystemExit) as error:
        raise InitcheckError(f"{name} failed: {describe(error)}") from error


@contextmanager
def about_the_batch(source: Source) -> Iterator[None]:
    """Errors name where a real batch came from."""
    data = source.spec.data
    try:
        yield
    except (Exception, SystemExit) as error:
        if data is None or (origin := str(data.file or data.factory)) in str(error):
            raise
        raise InitcheckError(f"with the batch from {origin}: {describe(error)}") from error
