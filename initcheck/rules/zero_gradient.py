import math
from collections.abc import Iterator
from functools import partial

from initcheck.record import MIXING, Layer, Parameter
from initcheck.rules import remedy
from initcheck.rules.base import Hit, Skipped, needs_whole_pass, rule
from initcheck.settings import Thresholds
from initcheck.structure import Structure, role_of

# A scale that is merely off leaves some gradient.
_BLOCKING = ("uninitialized", "symmetry", "norm-gain", "dead-relu", "saturation", "activation-jump", "non-finite")
_FREEZE = "or, if it is not to train, call requires_grad_(False) on it"


@rule(explains={"gradient-flow", "gradient-band", "unstable-steps"}, anywhere=True)
def zero_gradient(model: Structure, limits: Thresholds) -> Iterator[Hit]:
    """No gradient reaches a trainable parameter, now or once the gates open.

    ## What it checks
    Zero or tiny tensors that get a gradient are nudged, as a first step would, and the pass is repeated.
    A parameter that feeds the loss and is still cut off fails; one that the pass never uses warns. So does a
    side branch that only picks indices, as in top-k routing: it may be trained by a loss of its own. So does a
    batch whose loss is exactly zero, and a pretrained backbone under `no_grad`, which is a way to freeze it.

    ## Why it matters
    It keeps its random start for the whole run. The usual causes are `detach`, `no_grad`, and two zero
    factors that block each other.

    ## How to fix it
    Restore the path, draw one of the zero factors at random, or freeze the parameter on purpose.

    ## When it is fine
    Frozen parameters; experts, layers or heads that this batch skipped; outputs that this loss does not read.
    """
    needs_whole_pass(model)
    record, seen = model.record, model.record.opened
    trainable = [p for p in model.parameters.values() if p.trainable]
    if not trainable:
        raise Skipped("no parameter is trainable")
    if not model.layers or not math.isfinite(sum(seen.grad_norms.values())):
        raise Skipped("the gradients are not finite")
    reached = [p for p in trainable if seen.grad_norms.get(p.name) or p.grad_norm]
    if record.loss.value == 0 and not reached:  # as a margin loss is where the batch meets its margins
        message = "the loss is exactly zero for this batch, so no parameter gets a gradient"
        yield Hit("warn", (), message, 0, 0, "check with a batch that the model gets wrong", causes=_BLOCKING)
        return
    names, modules = {p.name for p in reached}, {p.module for p in reached}
    # A bias before a norm, or on attention's keys, has no gradient by construction.
    cut = [p for p in trainable if p.name not in names and not (p.use.job in ("bias", "shift") and p.module in modules)]
    if cut:
        yield from _cut_off(model, cut, reached)
    if record.gates:
        yield Hit(
            "note",
            record.gates,
            f"{record.gates[0]} starts closed and gets a gradient, so it was opened to judge what it hides",
            kind="gates",
        )


def _read_for_this_batch(model: Structure) -> set[int]:
    """Of several heads in one role, as a detector has for its scales, the loss may read only some."""
    heads = {p: role_of(model.layers[p].module) for p in model.heads if model.layers[p].parameters}
    busy = {role for p, role in heads.items() if model.layers[p].grad_norm}
    read = tuple(p for p, role in heads.items() if model.layers[p].grad_norm or role not in busy)
    return model.live if len(read) == len(heads) else model.upstream(read)


def _choosing(model: Structure) -> set[int]:
    """Layers off the main path, and with no gradient, that lead to a ranking."""
    found, waiting = set(), list(model.seen.choosers)
    while waiting:
        position = waiting.pop()
        if position not in found and position not in model.on_main and model.layers[position].grad_norm is None:
            found.add(position)
            waiting += model.layers[position].parents
    return found


def _is_masked_out(parameter: Parameter, layer: Layer) -> bool:
    """As a mask token is: it acts on no activation, and the gradient gets as far as the place where it enters."""
    job, in_a_matrix = parameter.use.job, layer.role in MIXING and parameter.name in layer.parameters
    return bool(layer.grad_norm) and ((job == "other" and not in_a_matrix) or (job == "gain" and not layer.parents))


def _cut_off(model: Structure, cut: list[Parameter], reached: list[Parameter]) -> Iterator[Hit]:
    seen = model.record.opened
    modules, roles = {p.module for p in reached}, {role_of(p.name) for p in reached}
    returned = model.upstream(seen.outputs)
    # Stochastic depth may have dropped a branch for the whole batch.
    dropped = model.upstream(
        tuple(p for p, layer in enumerate(model.layers) if layer.role == "dropout" and layer.rms == 0)
    )
    choosing = _choosing(model)
    read = _read_for_this_batch(model)
    zeros = {p.name for p in cut if p.rms == 0 and p.use.job in ("matrix", "gain")}
    causes = _BLOCKING if zeros else None  # with no zeros to blame, the gradient may have underflowed
    for parameter in sorted(cut, key=lambda p: (p.name not in zeros, -model.place(p))):
        name, position = parameter.name, parameter.use.layer
        freeze = f"{remedy.tensor(name)}.requires_grad_(False)  # if that is meant"
        if position is None or position not in model.live:
            if position in returned:
                yield Hit("note", (name,), f"{name} feeds only an output that this loss does not read", kind="aside")
            elif position is None and role_of(name) in roles:
                yield Hit("note", (name,), f"{name} was idle for this batch, while others of its role ran", kind="idle")
            else:
                message = f"{name} plays no part in the output, so it never trains"
                yield Hit("warn", (name,), message, 0, 0, freeze, kind="unused", aside=True, causes=())
        elif name not in seen.grad_norms and position in choosing:
            message = f"{name} only helps to pick indices, which pass no gradient, so this loss never trains it"
            fix = f"give it a loss of its own; {_FREEZE}"
            yield Hit("warn", (name,), message, 0, 0, fix, position, "picks", aside=True, causes=())
        elif name not in seen.grad_norms:
            message = f"{name} feeds the loss but gets no gradient: a detach or no_grad cuts it off"
            if parameter.pretrained and reached:
                yield Hit("warn", (name,), message, 0, 0, freeze, position, "held", aside=True, causes=())
            else:
                yield Hit("fail", (name,), message, 0, 0, f"remove the detach; {_FREEZE}", position, "cut", causes=())
        elif _is_masked_out(parameter, seen.layers[position]):
            message = f"the gradient of {name} is exactly zero for this batch"
            fix = f"check with a batch that uses it; {_FREEZE}"
            yield Hit("warn", (name,), message, 0, 0, fix, position, "masked", aside=True, causes=causes)
        elif name in zeros and position not in dropped:
            message = f"{name} is zero and so is its gradient, so it stays zero"
            fix = (
                remedy.redraw(model, parameter)
                if parameter.use.job == "matrix"
                else f"nn.init.ones_({remedy.tensor(name)})"
            )
            yield Hit("fail", (name,), message, 0, 0, fix, position, "zero", causes=causes)
        elif position in model.on_main and position in read and parameter.module not in modules:
            message, mend = f"the gradient of {name} is exactly zero", partial(remedy.mend_layer, model, position)
            yield Hit("fail", (name,), message, 0, 0, mend, position, "zero", causes=causes)
        elif position not in dropped:
            message = f"the gradient of {name} is exactly zero for this batch"
            mend = partial(remedy.mend_layer, model, position)
            yield Hit("warn", (name,), message, 0, 0, mend, position, "zero", mild=True, causes=causes)
