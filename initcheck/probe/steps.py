"""A few optimizer steps on the batch, after which the weights are put back."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from initcheck import progress
from initcheck.errors import InitcheckError, describe, nearest
from initcheck.probe import moments, sharded
from initcheck.probe.anatomy import Anatomy
from initcheck.probe.half import quick_half_products
from initcheck.probe.state import running
from initcheck.probe.task import Task
from initcheck.record import Step


def take_steps(anatomy: Anatomy, task: Task, count: int, settings: Mapping[str, Any]) -> tuple[Step, ...]:
    trainable = {name: p for name, p in anatomy.parameters.items() if p.requires_grad}
    if not trainable:
        raise InitcheckError("steps need a trainable parameter, and the model has none")
    steps: list[Step] = []
    device = anatomy.device
    with running(anatomy, task) as undo:
        for parameter in anatomy.parameters.values():
            undo.keep_values(parameter)
        # As in mixed-precision training, half-precision weights are updated through float32 copies.
        masters = {p: p.detach().float() for p in trainable.values() if p.element_size() < 4}
        optimizer = _optimizer([masters.get(p, p) for p in trainable.values()], **settings)
        for number in range(count):
            progress.update("optimizer step", f"{number + 1} of {count}")
            anatomy.model.zero_grad()
            try:
                batch = task.copied_to(device)
                with quick_half_products(anatomy, task.autocast):
                    with task.precision(device):
                        loss = batch.objective(batch.forward(anatomy.model))
                    if loss.requires_grad:
                        loss.backward()
                sharded.average_replicated_gradients(anatomy)
                grad_norms = _norms(anatomy, {name: p.grad for name, p in trainable.items() if p.grad is not None})
                _update(optimizer, masters)
            except Exception as error:
                raise InitcheckError(f"optimizer step {number + 1} failed: {describe(error)}") from error
            steps.append(Step(loss.item(), grad_norms, _norms(anatomy, trainable)))
            if not math.isfinite(steps[-1].loss + sum(grad_norms.values())):
                break
    return tuple(sharded.from_all(anatomy, steps)[0] if anatomy.distributed else steps)


def _update(optimizer: torch.optim.Optimizer, masters: Mapping[Any, Tensor]) -> None:
    for parameter, master in masters.items():
        master.grad = None if parameter.grad is None else parameter.grad.float()
    optimizer.step()
    for parameter, master in masters.items():
        parameter.data.copy_(master)


def _norms(anatomy: Anatomy, tensors: Mapping[str, Tensor]) -> dict[str, float]:
    parts = [sharded.own_part(anatomy.parameters[name], tensor) for name, tensor in tensors.items()]
    return sharded.joined_norms(anatomy, dict(zip(tensors, moments.norms(parts), strict=True)))


def _optimizer(parameters: list[Tensor], name: str = "adam", **options: Any) -> torch.optim.Optimizer:
    known = {n.lower(): kind for n, kind in vars(torch.optim).items() if isinstance(kind, type) and n != "Optimizer"}
    if name.lower() not in known:
        raise InitcheckError(f"unknown optimizer {name!r}.{nearest(name, known)}")
    try:
        return known[name.lower()](parameters, **{"lr": 1e-3, **options})
    except (TypeError, ValueError) as error:
        raise InitcheckError(f"optimizer {name}: {error}") from error
