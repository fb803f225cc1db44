"""One traced forward and backward pass that leaves the model as it was."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from initcheck import memory, progress
from initcheck.errors import InitcheckError, describe
from initcheck.probe import moments, sharded
from initcheck.probe.anatomy import Anatomy
from initcheck.probe.chance import describe_loss
from initcheck.probe.graph import Graph, Tag
from initcheck.probe.half import quick_half_products
from initcheck.probe.state import preserved, seeded
from initcheck.probe.task import Task
from initcheck.probe.tensors import floats_in, tensors_in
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
    graph, device = Graph(task.batch), anatomy.device
    with preserved(list(anatomy.modules.values()), train=task.train) as undo, seeded(task.seed, device):
        task = task.copied_to(device)
        tracer = Tracer(anatomy, graph, undo)
        try:
            _enter_inputs(graph, task)
            with quick_half_products(anatomy, task.autocast):
                objective, outputs = _forward(tracer, task)
            if after_forward:
                after_forward()
            sinks = tracer.tag_of(objective).parents
            loss = describe_loss(task, objective, tracer.losses)
            tracer.losses.clear()
            with quick_half_products(anatomy, task.autocast):
                grad_norms = _backward(tracer, objective) if objective.requires_grad else {}
        finally:
            sharded.release(anatomy)
            for hook in graph.hooks:
                hook.remove()
    seen = Pass(graph.freeze(), sinks, outputs, grad_norms, objective.requires_grad)
    seen, loss = sharded.pooled(anatomy, seen, loss)
    # One that no attribute holds was made inside forward, and is named by the module that used it.
    holders = [anatomy.holder(tensor) or user or "forward" for tensor, user in tracer.strangers.values()]
    unregistered = tuple(dict.fromkeys(holders))
    return Sweep(seen, loss, tracer.uses, tracer.buffers_read, unregistered, tracer.suspects)


def _enter_inputs(graph: Graph, task: Task) -> None:
    named: Iterable[tuple[str, Any]] = [*(("input", value) for value in task.args), *task.kwargs.items()]
    for name, value in named:
        for tensor in tensors_in(value):
            if tensor.layout == torch.strided and floats_in(tensor):
                graph.add(tensor, Tag(from_input=True), module="", op=name, role="input").kind = "input"
            else:
                graph.tag(tensor, Tag(from_input=True))


def _forward(tracer: Tracer, task: Task) -> tuple[Tensor, tuple[int, ...]]:
    stage = "the forward pass"
    try:
        with tracer.following(), task.precision(tracer.anatomy.device):
            result = task.forward(tracer.anatomy.model)
            with torch._C.DisableTorchFunction():
                settled = [tracer.settle(tensor, "output") for tensor in floats_in(result) if tensor.ndim]
            stage = "the loss"
            return task.objective(result), tuple(layer for layer in settled if layer is not None)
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
        raise InitcheckError(f"{stage} failed: {describe(error)}") from error


def _backward(tracer: Tracer, objective: Tensor) -> dict[str, float]:
    """Gradient norms. Each large gradient is freed as it arrives, unless more of it may follow."""
    anatomy = tracer.anatomy
    norms: dict[str, moments.Pending] = {}

    large = anatomy.device.type == "cpu" and sum(p.nbytes for p in anatomy.parameters.values()) > memory.GIB

    def take(name: str, parameter: Tensor) -> None:
        if parameter.grad is not None:
            norms[name] = moments.norm(moments.real(sharded.whole_gradient(anatomy, parameter.grad)))
            parameter.grad = None
            memory.released(parameter.nbytes if large else 0)

    for name, parameter in anatomy.parameters.items():
        # A reentrant checkpoint runs without grad first, then sends its own part of a shared gradient.
        in_parts = name in tracer.touched_without_grad and tracer.touches[name] > 1
        if parameter.requires_grad and parameter.numel() > moments.SMALL and not (in_parts or anatomy.distributed):
            tracer.graph.hooks.append(parameter.register_post_accumulate_grad_hook(partial(take, name)))
    progress.update("backward pass")
    try:
        objective.backward()
    except Exception as error:
        raise InitcheckError(f"the backward pass failed: {describe(error)}") from error
    for name, parameter in anatomy.parameters.items() if anatomy.distributed else ():
        take(name, parameter)  # one at a time, since each is gathered whole
    held = {name: p.grad for name, p in anatomy.parameters.items() if p.grad is not None}
    found = dict(zip(held, moments.norms(list(held.values())), strict=True))
    found |= {name: pair[0] for name, pair in zip(norms, moments.fetch(list(norms.values())), strict=True)}
    return {name: found[name] for name in anatomy.parameters if name in found}
