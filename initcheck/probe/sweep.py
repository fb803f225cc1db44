"""One traced forward and backward pass that leaves the model as it was."""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from initcheck.errors import InitcheckError, describe
from initcheck.probe import masks, sharded
from initcheck.probe.anatomy import Anatomy
from initcheck.probe.backward import gradient_norms
from initcheck.probe.chance import describe_loss
from initcheck.probe.graph import Graph, Tag
from initcheck.probe.half import quick_half_products
from initcheck.probe.meter import Meter
from initcheck.probe.state import running
from initcheck.probe.task import Task
from initcheck.probe.tensors import address, floats_in, tensors_in
from initcheck.probe.tokens import TokenGradients
from initcheck.probe.tracer import Tracer
from initcheck.record import Loss, Mixing, Pass, Use


class Sweep(NamedTuple):
    seen: Pass
    loss: Loss
    uses: dict[str, Use]
    buffers_read: dict[str, int]
    unregistered: tuple[str, ...]
    suspects: list[tuple[str, Mixing]]


def sweep(anatomy: Anatomy, task: Task, after_forward: Callable[[], None] | None = None) -> Sweep:
    meter = Meter(task.batch, waits=not anatomy.distributed, hurries=True)  # FSDP frees what a norm's figures need
    with np.errstate(all="ignore"):  # each sum is checked for overflow
        found = _sweep(anatomy, task, meter, after_forward)
        missed = any(sharded.from_all(anatomy, meter.missed)) if anatomy.distributed else meter.missed
        return _sweep(anatomy, task, Meter(task.batch), after_forward) if missed else found


def _sweep(anatomy: Anatomy, task: Task, meter: Meter, after_forward: Callable[[], None] | None) -> Sweep:
    graph, device = Graph(meter, task.silenced), anatomy.device
    with running(anatomy, task) as undo:
        task = task.copied_to(device)
        tracer = Tracer(anatomy, graph, undo)
        try:
            _enter_inputs(graph, task)
            try:
                with quick_half_products(anatomy, task.autocast):
                    result, objective, outputs = _forward(tracer, task)
            except InitcheckError as error:
                if anatomy.distributed or not (found := _up_to_nan(tracer, error)):
                    raise
                return found
            meter.settle()
            if after_forward:
                after_forward()
            sinks = tracer.tag_of(objective).parents
            loss = describe_loss(task, objective, tracer.losses, result)
            del result  # the backward pass may free it
            tracer.losses.clear()
            tokens = TokenGradients(tracer)
            with quick_half_products(anatomy, task.autocast):
                grad_norms = gradient_norms(tracer, objective) if objective.requires_grad else {}
            unregistered = _unregistered(tracer)
        finally:
            sharded.release(anatomy)
            for hook in graph.hooks:
                hook.remove()
    choosers = frozenset(tracer.choosers - tracer.detached)  # indices need no detach, so its values may count too
    seen = Pass(graph.freeze(), sinks, outputs, grad_norms, objective.requires_grad, choosers, tokens.in_step())
    seen, loss = sharded.pooled(anatomy, seen, loss)
    unseen = (name for name in seen.grad_norms if name not in tracer.touches and anatomy.parameters[name].ndim > 1)
    uses = dict.fromkeys(unseen, Use("hidden")) | masks.with_smaller_fans(tracer.uses, tracer.densities)
    return Sweep(seen, loss, uses, tracer.buffers_read, unregistered, tracer.suspects)


def _unregistered(tracer: Tracer) -> tuple[str, ...]:
    """One that no attribute holds was made inside forward, and is named by the module that used it."""
    anatomy = tracer.anatomy
    # A teacher under no_grad was never to train. A reentrant checkpoint runs so too, and then gives a gradient.
    strangers = [
        (t, user) for key, (t, user) in tracer.strangers.items() if key in tracer.differentiated or _has_grad(t)
    ]
    # A frozen weight in a new wrapper, as DoRA makes one, was never to train.
    frozen = {address(p) for p in anatomy.parameters.values() if not p.requires_grad} if strangers else set()
    lost = [(tensor, user) for tensor, user in strangers if not address(tensor) or address(tensor) not in frozen]
    return tuple(dict.fromkeys(anatomy.holder(tensor) or user or "forward" for tensor, user in lost))


def _has_grad(tensor: Tensor) -> bool:
    return tensor.is_leaf and tensor.grad is not None


def _up_to_nan(tracer: Tracer, error: InitcheckError) -> Sweep | None:
    """Distributions, BCELoss and asserts raise on NaN. Then the NaN is the finding, and the layers show its cause."""
    with suppress(RuntimeError):  # a GPU that has asserted or is full
        tracer.graph.meter.settle()
        layers = tracer.graph.freeze()
        if layers and layers[-1].role != "input" and math.isnan(layers[-1].mean):
            seen = Pass(layers, (len(layers) - 1,), (), {}, False, cut_short=str(error).splitlines()[0])
            return Sweep(seen, Loss("none"), tracer.uses, tracer.buffers_read, (), [])
    return None


def _enter_inputs(graph: Graph, task: Task) -> None:
    named: Iterable[tuple[str, Any]] = [*(("input", value) for value in task.args), *task.kwargs.items()]
    for name, value in named:
        for tensor in tensors_in(value):
            if tensor.layout == torch.strided and floats_in(tensor):
                graph.add(tensor, Tag(from_input=True), module="", op=name, role="input").kind = "input"
            else:
                graph.tag(tensor, Tag(from_input=True))


def _forward(tracer: Tracer, task: Task) -> tuple[Any, Tensor, tuple[int, ...]]:
    stage = "the forward pass"
    try:
        with tracer.following(), task.precision(tracer.anatomy.device):
            result = task.forward(tracer.anatomy.model)
            with torch._C.DisableTorchFunction():
                settled = [tracer.settle(tensor, "output") for tensor in floats_in(result) if tensor.ndim]
            stage = "the loss"
            return result, task.objective(result), tuple(layer for layer in settled if layer is not None)
    except InitcheckError:
        raise
    except (Exception, SystemExit) as error:
        if tracer.stack:
            frame = tracer.stack[-1]
            shapes = " and ".join(str(list(shape)) for shape, _ in frame.inputs[:3]) or "no tensor"
            weight = frame.module._parameters.get("weight")
            own = "" if weight is None else f", weight {list(weight.shape)}"
            place = f"layer {frame.name}" if frame.name else "the model"
            stage = f"{place} ({type(frame.module).__name__}{own}), given {shapes},"
        raise InitcheckError(f"{stage} failed: {describe(error)}{_left_behind(tracer)}") from error


def _left_behind(tracer: Tracer) -> str:
    for tensor, _ in tracer.strangers.values():
        if tensor.device not in tracer.anatomy.devices and (holder := tracer.anatomy.holder(tensor)):
            return f"\n{holder} is not registered, so it stayed on {tensor.device}. Use nn.ModuleList or nn.Parameter."
    return ""
