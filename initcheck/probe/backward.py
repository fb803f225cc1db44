"""The backward pass, which keeps no weight's gradient longer than its norm takes."""

import torch
from torch import Tensor

from initcheck import memory, progress
from initcheck.errors import InitcheckError, describe
from initcheck.probe import moments, sharded
from initcheck.probe.divert import Diversion
from initcheck.probe.tensors import dense_bytes, is_sharded
from initcheck.probe.tracer import Tracer


def gradient_norms(tracer: Tracer, objective: Tensor) -> dict[str, float]:
    anatomy, hooks = tracer.anatomy, tracer.graph.hooks
    norms: dict[int, moments.Pending] = {}  # by the parameter's id
    large = anatomy.device.type == "cpu" and sum(map(dense_bytes, anatomy.parameters.values())) > memory.GIB

    def take(parameter: Tensor) -> None:
        if parameter.grad is not None:
            norms[id(parameter)] = moments.norm(moments.real(sharded.own_part(parameter, parameter.grad)))
            parameter.grad = None
            memory.released(dense_bytes(parameter) if large else 0)

    progress.update("backward pass")
    try:
        diversion = Diversion(norms)
        leaves = diversion.leaves(objective, hooks) if anatomy.is_local_cpu else None
        formed = {id(leaf) for leaf in leaves or anatomy.parameters.values()}
        for name, parameter in anatomy.parameters.items():
            if id(parameter) in formed and parameter.requires_grad and _is_taken_on_arrival(tracer, name):
                hooks.append(parameter.register_post_accumulate_grad_hook(take))
        with torch.autocast("cpu", enabled=False):  # a caller's would round the shortcuts' products
            objective.backward(inputs=leaves)
            diversion.finish()
    except Exception as error:
        raise InitcheckError(f"the backward pass failed: {describe(error)}") from error
    sharded.average_replicated_gradients(anatomy)
    held = {id(p): sharded.own_part(p, p.grad) for p in anatomy.parameters.values() if p.grad is not None}
    found = dict(zip(held, moments.norms(list(held.values())), strict=True))
    found |= {key: pair[0] for key, pair in zip(norms, moments.fetch(list(norms.values())), strict=True)}
    return sharded.joined_norms(
        anatomy, {name: found[id(p)] for name, p in anatomy.parameters.items() if id(p) in found}
    )


def _is_taken_on_arrival(tracer: Tracer, name: str) -> bool:
    parameter, shared = tracer.anatomy.parameters[name], tracer.touches.get(name, 0) > 1
    if tracer.anatomy.distributed:
        # A replica's gradient must be averaged first. Small shards go too, since they share a buffer with large ones.
        return is_sharded(parameter) and not shared
    # A reentrant checkpoint runs without grad first, then sends its own part of a shared gradient.
    return parameter.numel() > moments.SMALL and not (shared and name in tracer.touched_without_grad)
