"""The backward pass, which keeps no weight's gradient longer than its norm takes."""

from torch import Tensor

from initcheck import memory, progress
from initcheck.errors import InitcheckError, describe
from initcheck.probe import gram, moments, sharded
from initcheck.probe.tracer import Tracer


def gradient_norms(tracer: Tracer, objective: Tensor) -> dict[str, float]:
    anatomy, hooks = tracer.anatomy, tracer.graph.hooks
    norms: dict[int, moments.Pending] = {}  # by the parameter's id
    on_cpu = anatomy.device.type == "cpu"
    large = on_cpu and sum(p.nbytes for p in anatomy.parameters.values()) > memory.GIB

    def take(parameter: Tensor) -> None:
        if parameter.grad is not None:
            norms[id(parameter)] = moments.norm(moments.real(sharded.whole_gradient(anatomy, parameter.grad)))
            parameter.grad = None
            memory.released(parameter.nbytes if large else 0)

    progress.update("backward pass")
    try:
        leaves = gram.divert(objective, norms, hooks) if on_cpu and not anatomy.distributed else None
        formed = {id(leaf) for leaf in leaves or anatomy.parameters.values()}
        for name, parameter in anatomy.parameters.items():
            if id(parameter) in formed and parameter.numel() > moments.SMALL and parameter.requires_grad:
                # A reentrant checkpoint runs without grad first, then sends its own part of a shared gradient.
                in_parts = name in tracer.touched_without_grad and tracer.touches[name] > 1
                if not (in_parts or anatomy.distributed):
                    hooks.append(parameter.register_post_accumulate_grad_hook(take))
        objective.backward(inputs=leaves)
    except Exception as error:
        raise InitcheckError(f"the backward pass failed: {describe(error)}") from error
    for parameter in anatomy.parameters.values() if anatomy.distributed else ():
        take(parameter)  # one at a time, since each is gathered whole
    held = {id(p): p.grad for p in anatomy.parameters.values() if p.grad is not None}
    found = dict(zip(held, moments.norms(list(held.values())), strict=True))
    found |= {key: pair[0] for key, pair in zip(norms, moments.fetch(list(norms.values())), strict=True)}
    return {name: found[id(p)] for name, p in anatomy.parameters.items() if id(p) in found}
