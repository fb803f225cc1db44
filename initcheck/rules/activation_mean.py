from collections.abc import Iterator
from functools import partial

from initcheck.rules import remedy
from initcheck.rules.base import SYMPTOMS, Hit, needs_forward, number, ratio, rule
from initcheck.settings import Thresholds
from initcheck.structure import Structure

_SIZE = 0.5  # a smaller mean leaves every activation on its working range
_ANY_OFFSET = ("softplus", "softmax", "log_softmax", "sin")


@rule(explains=SYMPTOMS)
def activation_mean(model: Structure, limits: Thresholds) -> Iterator[Hit]:
    """An activation's input is centred far from zero.

    ## What it checks
    A mean of more than 2 stds (`activation_mean`) and more than 0.5, just before an activation.

    ## Why it matters
    Every unit then sits on the same side: always off, always saturated, or always linear.

    ## How to fix it
    Start hidden biases at 0.

    ## When it is fine
    An output bias that holds a class prior, and the bias of a gate.
    """
    needs_forward(model)
    for position in sorted(model.live - model.heads):
        layer = model.layers[position]
        if layer.role != "activation" or len(layer.parents) != 1 or model.is_gate(position):
            continue
        given = model.layers[layer.parents[0]]
        # Pooled values and a residual stream that has been through a ReLU are positive anyway.
        if given.role in ("input", "pool", "sum") or layer.bent or layer.traits.activation in _ANY_OFFSET:
            continue
        if abs(given.mean) > max(_SIZE, limits.activation_mean * given.std) and not model.is_pretrained(position):
            message = f"{layer.label} gets values with mean {number(given.mean)} and std {number(given.std)}"
            yield Hit(
                "warn",
                (model.blame(position),),
                message,
                ratio(abs(given.mean), given.std),
                limits.activation_mean,
                partial(remedy.mend_layer, model, position),
                position,
            )
