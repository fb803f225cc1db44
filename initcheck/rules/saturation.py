import math
from collections.abc import Iterator
from functools import partial

from initcheck.rules import remedy
from initcheck.rules.base import SYMPTOMS, Hit, needs_forward, rule
from initcheck.settings import Thresholds
from initcheck.structure import Structure

_LEFT = 0.05


@rule(explains=SYMPTOMS)
def saturation(model: Structure, limits: Thresholds) -> Iterator[Hit]:
    """A bounded activation sits on its flat ends.

    ## What it checks
    The share of values where tanh, sigmoid, ELU and their kin have lost nearly all their slope. Over
    30% (`saturation`) warns. It fails when under 5% of the routes along the main path avoid such values.

    ## Why it matters
    Saturated units pass almost no gradient, and answer every input alike.

    ## How to fix it
    Shrink the weights before it, and start its biases at 0.

    ## When it is fine
    An output sigmoid whose bias holds a rare class's rate.
    """
    needs_forward(model)
    saturated = [
        (position, layer)
        for position, layer in enumerate(model.layers)
        if layer.profile.saturated > limits.saturation and position in model.live
        if not (_holds_prior(model, position) or model.is_pretrained(position))
    ]
    left = math.prod(1 - layer.profile.saturated for position, layer in saturated if position in model.on_main)
    for position, layer in saturated:
        share, fails = layer.profile.saturated, left < _LEFT and position in model.on_main
        message = f"{share:.0%} of the output of {layer.label} is saturated"
        fix = partial(remedy.mend_layer, model, position)
        yield Hit(
            "fail" if fails else "warn", (model.blame(position),), message, share, limits.saturation, fix, position
        )


def _holds_prior(model: Structure, position: int) -> bool:
    layer = model.layers[position]
    return (
        position in model.heads
        and layer.traits.activation == "sigmoid"
        and layer.std < 0.05
        and 1e-4 < layer.mean < 0.5
    )
