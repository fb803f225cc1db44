from collections.abc import Iterator
from functools import partial

from initcheck.rules import remedy
from initcheck.rules.base import (
    SYMPTOMS,
    Hit,
    needs_forward,
    rule,
)
from initcheck.settings import Thresholds
from initcheck.structure import Structure


@rule(explains=SYMPTOMS)
def saturation(model: Structure, limits: Thresholds) -> Iterator[Hit]:
    """A bounded activation sits on its flat ends.

    ## What it checks
    The share of values where tanh, sigmoid, ELU and their kin have lost nearly all their slope. Over
    half (`saturation`) fails on the main path, and warns in a branch or a gate. Half that warns.

    ## Why it matters
    Saturated units pass almost no gradient, and answer every input alike.

    ## How to fix it
    Shrink the weights before it, and start its biases at 0.

    ## When it is fine
    An output sigmoid whose bias holds a rare class's rate.
    """
    needs_forward(model)
    for position in sorted(model.live):
        layer = model.layers[position]
        share, main = layer.profile.saturated, position in model.on_main
        prior = position in model.heads and layer.std < 0.05 and layer.traits.activation == "sigmoid" and 1e-4 < layer.mean < 0.5
        if share > limits.saturation / (2 if main else 1) and not prior and not model.is_pretrained(position):
            fails = main and share > limits.saturation
            yield Hit(
                "fail" if fails else "warn", (model.blame(position),), f"{share:.0%} of the output of {layer.label} is saturated",
                share, limits.saturation / (2 if main and share <= limits.saturation else 1), partial(remedy.mend_layer, model, position), position,
            )  # fmt: skip
