import math
from collections.abc import Iterator

from initcheck.rules import remedy
from initcheck.rules.base import Hit, number, rule
from initcheck.settings import Thresholds
from initcheck.structure import Structure

_CLOSED = -1.0
_OPEN = 0.5
_KEPT = 1e-8


@rule(explains={"gradient-flow", "gradient-band", "signal-lost"})
def forget_gate(model: Structure, limits: Thresholds) -> Iterator[Hit]:
    """An LSTM starts out forgetting what it has to remember.

    ## What it checks
    The sum of the two forget-gate biases. At -1 or less the gate is closed. Near 0, PyTorch's default, it
    warns when the loss reads only the end of a sequence so long that under 1e-8 of its start is left.

    ## Why it matters
    The cell keeps sigmoid(bias) of its state at each step, so early inputs get no gradient.

    ## How to fix it
    Set the forget bias to 1, or 2 for long sequences: `init: {scheme: forget_bias, value: 2}`.
    """
    for position, layer in enumerate(model.layers):
        bias, steps = layer.traits.forget_bias, layer.traits.steps
        if bias is None or not bias < _OPEN or model.is_pretrained(position):
            continue
        keeps = (1 + math.tanh(bias / 2)) / 2
        reads_the_end = layer.grad_values is None or (layer.grad_values == 0).mean() > 0.8
        message = f"{layer.label} has forget bias {bias:.2f}, so it keeps {keeps:.0%} of its state at each step"
        if steps > 1:
            message += f" and {number(keeps**steps)} over {steps} steps"
        name = next(name for name in layer.parameters if "bias" in name)
        fix = f"{remedy.tensor(name)}.data.chunk(4)[1].add_({2 - bias:.2g})"
        serious = bias <= _CLOSED or (reads_the_end and keeps**steps < _KEPT)
        yield Hit("warn" if serious else "note", (layer.module or name,), message, bias, _OPEN, fix, position)
