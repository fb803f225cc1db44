import math
from collections.abc import Iterator

from initcheck.rules.base import Hit, rule
from initcheck.settings import Thresholds
from initcheck.structure import Structure


@rule(explains={"initial-loss", "zero-gradient", "unstable-steps"})
def non_finite(model: Structure, limits: Thresholds) -> Iterator[Hit]:
    """NaN or Inf appears in the forward or the backward pass.

    ## What it checks
    The outputs, the loss and every gradient. It names the layer where the first bad value is made, also when
    a later step raises on it, as BCELoss and distributions do.

    ## Why it matters
    One optimizer step spreads it to every weight.

    ## How to fix it
    In the forward pass, look for an overflow, or a division or log whose epsilon is missing or rounds
    to 0 in float16. In the backward pass, look for `sqrt`, `norm` or `pow` at exactly 0.
    """
    start, loss = model.record.start, model.record.loss.value
    layers = start.layers
    broken_weights = [name for name, norm in start.grad_norms.items() if not math.isfinite(norm)]
    if loss is not None and math.isfinite(loss) and not broken_weights:
        return  # infinite values that the loss survives are masks
    if (position := next((p for p in start.sinks if not layers[p].finite), None)) is not None:
        while broken := [parent for parent in layers[position].parents if not layers[parent].finite]:
            position = broken[0]
        layer = layers[position]
        message = (
            f"{'Inf' if math.isinf(layer.mean) else 'NaN'} first appears in the output of {layer.label} ({layer.dtype})"
        )
        message += f"; then {start.cut_short}" if start.cut_short else ""
        fix = "x.float()  # for this step; and give any division, root or log an epsilon"
        fix = "torch.nan_to_num(x)  # or mend the data" if layer.role == "input" else fix
        yield Hit("fail", (layer.module or layer.name,), message, fix=fix, at=position, causes=_causes(model))
    elif loss is not None and not math.isfinite(loss):
        where = tuple(map(model.blame, start.sinks))
        fix = "check the targets, and any log or division in the loss"
        yield Hit("fail", where, f"the loss is {loss} although the output is finite", fix=fix, at=model.end)
    elif broken_weights:
        yield _born_backward(model, broken_weights)


def _born_backward(model: Structure, broken_weights: list[str]) -> Hit:
    layers = model.record.start.layers
    broken = [p for p in sorted(model.live) if not math.isfinite(layers[p].grad_norm or 0)]
    if not broken:
        name, where = broken_weights[-1], (broken_weights[-1],)
    else:  # the last layer with a bad gradient got it from what reads its output
        readers = [layers[child] for child in model.children[broken[-1]] if child != model.end]
        name = readers[0].label if readers else "the loss"
        where = (*(reader.module for reader in readers[:1] if reader.module), model.blame(broken[-1]))  # type: ignore[assignment]
    message = f"the forward pass is finite, but the gradient turns NaN or Inf on its way back through {name}"
    return Hit(
        "fail",
        where,
        message,
        fix="torch.sqrt(x + 1e-6)  # keep roots, norms and logs away from 0",
        at=model.end,
        causes=_causes(model),
    )


def _causes(model: Structure) -> tuple[()] | None:
    """Another rule explains it only where there is raw memory, or values have grown or shrunk far."""
    record = model.record
    sizes = [layer.rms for layer in record.start.layers if layer.from_input and layer.finite]
    return None if record.unfilled or record.bad_statistics or any(not 1e-6 < size < 20 for size in sizes) else ()
