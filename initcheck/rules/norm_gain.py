import math
from collections.abc import Iterator

from initcheck.record import Layer
from initcheck.rules import remedy
from initcheck.rules.base import SYMPTOMS, Hit, number, rule
from initcheck.settings import Thresholds
from initcheck.structure import Structure

_NEAR_ZERO = 0.1


@rule(explains=SYMPTOMS)
def norm_gain(model: Structure, limits: Thresholds) -> Iterator[Hit]:
    """A norm's gain starts near zero where it is not a gate.

    ## What it checks
    Gains under 0.1 whose output is that small too. Other fresh gains than 1, and shifts than 0,
    get a note.

    ## Why it matters
    The norm passes on almost nothing. Before a ReLU a zero gain gets no gradient and never recovers.
    The usual cause is an init routine that treats every `weight` alike.

    ## How to fix it
    Set gains to 1 and shifts to 0.

    ## When it is fine
    On the last norm of a residual branch: the block starts as the identity, and the gain opens.
    """
    for parameter in model.parameters.values():
        position, job = model.place(parameter), parameter.use.job
        if job not in ("gain", "shift") or parameter.pretrained or not math.isfinite(parameter.mean):
            continue
        layer = model.record.start.layers[position]
        if layer.role != "norm":
            continue
        name, size = parameter.name, number(parameter.rms)
        if job == "shift":
            if parameter.rms > 0:
                yield Hit("note", (name,), f"{name} starts at size {size}, not 0", parameter.rms, at=position, kind=job)
        elif parameter.rms < _NEAR_ZERO:
            gate = model.ends_branch(position, past_activations=name in model.record.gates) or position in model.heads
            if not gate and not _passes_more_than(parameter.rms, layer):
                message = f"{name} has size {size} and ends no residual branch, so little gets past this norm"
                yield Hit(
                    "fail",
                    (name,),
                    message,
                    parameter.rms,
                    _NEAR_ZERO,
                    f"nn.init.ones_({remedy.tensor(name)})",
                    position,
                )
        elif (parameter.mean, parameter.std) != (1, 0):
            yield Hit("note", (name,), f"{name} starts at size {size}, not all 1", parameter.rms, at=position, kind=job)


def _passes_more_than(gain: float, layer: Layer) -> bool:
    """Some norms store the gain minus 1, and some add their input back."""
    if layer.signal > max(3 * gain, _NEAR_ZERO / 10):
        return True
    return layer.std > 2 * _NEAR_ZERO and (len(layer.parameters) == 1 or layer.signal > _NEAR_ZERO or layer.std > 0.9)
