from collections.abc import Iterator

from initcheck.rules import remedy
from initcheck.rules.base import Hit, Skipped, number, rule
from initcheck.settings import Thresholds
from initcheck.structure import Structure

_FEWEST_KEYS = 4
_LARGE_INPUT = 3.0  # scores grow with its square


@rule(explains={"gradient-flow", "gradient-band", "zero-gradient", "unstable-steps"})
def attention_saturated(model: Structure, limits: Thresholds) -> Iterator[Hit]:
    """Attention starts out nearly one-hot.

    ## What it checks
    The mean top probability of fresh attention layers, PyTorch's fused ones included. Over 0.8 (`attention`) in
    half of them or more fails; three quarters of that in any one warns.

    ## Why it matters
    Each token looks at one random other token, and the softmax passes almost no gradient to change that.

    ## How to fix it
    Divide the scores by sqrt(head width), and draw Q and K with Xavier or std 0.02. Where the input is too
    large, shrink the layer that makes it: an embedding that is multiplied by sqrt(width) needs std 1 / sqrt(width).
    """
    fresh = [
        (position, layer.traits.focus)
        for position, layer in enumerate(model.layers)
        if layer.traits.focus is not None and layer.traits.steps >= _FEWEST_KEYS and not model.is_pretrained(position)
    ]
    unmeasured = [layer for layer in model.layers if layer.role == "attention" and layer.traits.focus is None]
    if unmeasured and not fresh:
        raise Skipped(f"{unmeasured[0].module or unmeasured[0].name} attends in a custom kernel")
    widespread = sum(focus > limits.attention for _, focus in fresh) >= len(fresh) / 2
    limit = limits.attention * (1 if widespread else 0.75)
    for position, focus in fresh:
        if focus > limit:
            layer = model.layers[position]
            message = (
                f"in {layer.module or layer.name}, "
                f"each query gives {focus:.0%} of its attention to one of {layer.traits.steps} keys"
            )
            where: tuple[str, ...] = (layer.module or model.blame(min(layer.parents, default=position)),)
            fix = "scores = q @ k.mT / q.shape[-1] ** 0.5  # with Xavier weights for q and k"
            if (given := _large_input(model, position)) is not None:
                source = model.largest_term(given)
                message += f", since its input has std {number(model.layers[given].std)}"
                where, fix = (model.blame(source), *where), remedy.mend_layer(model, source) or fix
            yield Hit("fail" if widespread else "warn", where, message, focus, limit, fix, position)


def _large_input(model: Structure, position: int) -> int | None:
    """The layer that queries and keys are made from, if its size is the cause."""
    own = model.layers[position].parameters
    projection = position if own else min(model.layers[position].parents, default=position)
    if (matrix := model.matrix_at(projection)) is None or model.normalized_at_once(model.place(matrix)):
        return None
    given = next(iter(model.feeding(model.place(matrix))), None)
    large = given is not None and model.layers[given].role != "norm" and model.layers[given].std > _LARGE_INPUT
    return given if large else None
