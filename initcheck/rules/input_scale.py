from collections.abc import Iterator

from initcheck.rules.base import SYMPTOMS, Hit, Severity, number, rule
from initcheck.settings import Thresholds
from initcheck.structure import Structure

_LARGEST = 10.0
_SMALLEST = 0.01


@rule(explains=SYMPTOMS)
def input_scale(model: Structure, limits: Thresholds) -> Iterator[Hit]:
    """The input reaches the first weights far from unit size.

    ## What it checks
    An input whose RMS is over 10 or under 0.01, unless the first weight layer's output is back in range
    or is normalized.

    ## Why it matters
    Every scheme assumes inputs of about unit variance, so every activation is off by the same factor.

    ## How to fix it
    Standardize the data. Pixels from 0 to 255 are the usual cause.
    """
    for position, layer in enumerate(model.layers):
        if layer.role not in ("weight", "recurrent") or layer.bent or len(layer.parents) != 1:
            continue
        given = model.layers[layer.parents[0]]
        too_large = given.rms > _LARGEST and (layer.rms > _LARGEST / 2 or layer.role == "recurrent")
        too_small = 0 < given.rms < _SMALLEST and layer.signal < _SMALLEST and given.profile.zeros < 0.5
        if given.role == "input" and (too_large or too_small):
            message = (
                f"{given.label} has mean {number(given.mean)} and std {number(given.std)}, not 0 and 1, "
                f"and is not rescaled before {layer.label}"
            )
            severity: Severity = (
                "note" if model.normalized_at_once(position) and model.scale_is_removed(position) else "warn"
            )
            fix = f"x = (x {'+' if given.mean < 0 else '-'} {abs(given.mean):.3g}) / {given.std or 1:.3g}"
            yield Hit(severity, (model.blame(position),), message, given.rms, _LARGEST if too_large else _SMALLEST, fix)
