from collections.abc import Iterator
from functools import partial

from initcheck.rules import remedy
from initcheck.rules.base import Hit, number, rule
from initcheck.settings import Thresholds
from initcheck.structure import Structure

_FLOAT16_MAX = 65504.0
_FLOAT16_TINY = 6.1e-5  # the smallest value with full precision
_HEADROOM = 8.0
_LARGEST_RMS = 1e18  # its square still fits in float32 and bfloat16


@rule(explains={"non-finite", "unstable-steps"})
def dtype_range(model: Structure, limits: Thresholds) -> Iterator[Hit]:
    """Activations are near the limits of their dtype.

    ## What it checks
    In float16: values within 8x of 65,504, or an RMS under 6e-5, where precision runs out. In float32
    and bfloat16: an RMS over 1e18, whose square overflows.

    ## Why it matters
    Activations grow in training, and the first overflow turns the loss into NaN.

    ## How to fix it
    Shrink the weights before that layer, or use bfloat16.
    """
    for position in sorted(model.live):
        layer = model.layers[position]
        if not layer.finite or layer.dtype == "float64" or not layer.from_input:
            continue
        if (peak := layer.traits.peak or 0) > _FLOAT16_MAX / _HEADROOM:
            value, limit, problem = peak, _FLOAT16_MAX / _HEADROOM, "near the largest"
        elif layer.dtype == "float16" and 0 < layer.rms < _FLOAT16_TINY and position in model.on_main:
            value, limit, problem = layer.rms, _FLOAT16_TINY, "under the smallest precise"
        elif layer.rms > _LARGEST_RMS and layer.role != "sum":  # a running maximum starts from such a value
            value, limit, problem = layer.rms, _LARGEST_RMS, "too large to square as a"
        else:
            continue
        message = f"{layer.label} has values of {number(value)}, {problem} {layer.dtype}"
        yield Hit(
            "warn",
            (model.blame(position),),
            message,
            value,
            limit,
            partial(remedy.mend_layer, model, position),
            position,
        )
