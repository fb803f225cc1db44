from collections.abc import Iterator

from initcheck.preprocessing import LARGEST, SMALLEST, Arrival, arrivals
from initcheck.rules.base import SYMPTOMS, Hit, Severity, factor, number, rule
from initcheck.settings import Thresholds
from initcheck.structure import Structure


@rule(explains=SYMPTOMS)
def input_scale(model: Structure, limits: Thresholds) -> Iterator[Hit]:
    """The input reaches the first weights far from unit size.

    ## What it checks
    An input whose RMS is over 10 or under 0.01, unless the first weight layer's output is back in range
    or is normalized. What the model itself does to the input first, such as dividing it by 255, counts.

    ## Why it matters
    Every scheme assumes inputs of about unit variance, so every activation is off by the same factor.

    ## How to fix it
    Standardize the data, once. The usual causes are pixels from 0 to 255, and pixels that both the loader
    and the model divide by 255.
    """
    for name, (mean, std) in model.record.redrawn.items():
        message = f"the model scales {name} down, so it was drawn with mean {number(mean)} and std {number(std)}"
        yield Hit("note", (), message, kind="redrawn")
    for arrival in arrivals(model.layers):
        layer, rescaled = model.layers[arrival.position], factor(arrival.factor) > limits.activation_jump
        too_large = arrival.rms > LARGEST and (layer.rms > LARGEST / 2 or layer.role == "recurrent")
        dense = arrival.source is not None and arrival.source.profile.zeros < 0.5
        if too_large or (dense and 0 < arrival.rms < SMALLEST and layer.signal < SMALLEST):
            harmless = model.normalized_at_once(arrival.position) and model.scale_is_removed(arrival.position)
            severity: Severity = "note" if harmless else "warn"
            message, fix = _words(arrival, layer.label, rescaled=rescaled)
            limit = LARGEST if too_large else SMALLEST
            yield Hit(
                severity, (model.blame(arrival.position),), message, arrival.rms, limit, fix, shrinks=not too_large
            )


def _words(arrival: Arrival, reader: str, *, rescaled: bool) -> tuple[str, str]:
    source, mean, std = arrival.source, arrival.mean, arrival.std
    name = source.label if source else "the input"
    message = f"{name} reaches {reader} with mean {number(mean)} and std {number(std)}"
    if source and rescaled:
        fix = "give the batch at the scale that forward expects, or change how forward rescales it"
        return f"{message}, though it is given with std {number(source.std)}", fix
    return f"{message}, not 0 and 1", f"x = (x {'+' if mean < 0 else '-'} {abs(mean):.3g}) / {std or 1:.3g}"
