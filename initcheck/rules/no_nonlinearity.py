from collections.abc import Iterator

from initcheck.record import MIXING, Parameter
from initcheck.rules.base import Hit, rule
from initcheck.settings import Thresholds
from initcheck.structure import Structure


@rule(in_code=True)
def no_nonlinearity(model: Structure, limits: Thresholds) -> Iterator[Hit]:
    """Weight layers follow each other with no activation between them.

    ## What it checks
    A model of several layers that is linear throughout, and any two dense layers that widen and then
    narrow again with nothing nonlinear between.

    ## Why it matters
    A product of matrices is one matrix, so the extra layers add nothing.

    ## How to fix it
    Apply the activation. Check that its result is used: `F.relu(x)` alone changes nothing.

    ## When it is fine
    A low-rank bottleneck, such as LoRA, is linear on purpose.
    """
    flowing = [p for p in sorted(model.live) if model.layers[p].from_input]
    all_linear = not any(
        model.layers[p].bent or model.layers[p].role in ("activation", "attention", "recurrent", "product")
        for p in flowing
        if p not in model.heads or model.layers[p].role in MIXING
    )
    for position in flowing:
        layer = model.layers[position]
        if layer.role != "weight" or model.is_pretrained(position):
            continue
        for later in model.following(position):
            after = model.layers[later]
            if after.bent or after.role not in ("weight", "dropout", "adjust", *(["norm"] if all_linear else [])):
                break
            if after.role == "weight":
                first, second = model.matrix_at(position), model.matrix_at(later)
                if first and second and _adds_nothing(first, second, all_linear and position in model.on_main):
                    message = (
                        f"nothing nonlinear lies between {layer.label} and {after.label}, so they act as one layer"
                    )
                    yield Hit(
                        "warn",
                        (model.blame(position), model.blame(later)),
                        message,
                        fix="x = F.relu(x)  # between them",
                        at=position,
                    )
                break


def _adds_nothing(first: Parameter, second: Parameter, all_linear: bool) -> bool:
    dense = len(first.shape) == len(second.shape) == 2 and first.use.fan_out == second.use.fan_in
    widens = first.use.fan_out > max(first.use.fan_in, second.use.fan_out)
    return first.trainable and second.trainable and (all_linear or (dense and widens))
