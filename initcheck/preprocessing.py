"""What a model makes of its input before the first weights, where that is only a change of scale and mean."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from initcheck.record import Layer, Pass

SMALLEST, LARGEST = 0.01, 10.0  # RMS of an input that the usual schemes can take
_DIVIDED = 10  # more than resizing or averaging over neighbours takes from noise


class Arrival(NamedTuple):
    """A batch as one of the first weight layers gets it."""

    position: int  # of that layer
    source: Layer | None  # None for integers, which are no layer
    mean: float
    std: float
    factor: float  # by which the model has multiplied it

    @property
    def rms(self) -> float:
        return math.hypot(self.mean, self.std)


def arrivals(layers: Sequence[Layer]) -> Iterator[Arrival]:
    for position, layer in enumerate(layers):
        if layer.role not in ("weight", "recurrent"):
            continue
        start = layer
        while (start is layer or _may_rescale(start)) and len(start.parents) == 1 and not start.bent:
            start = layers[start.parents[0]]
        figures = layer.traits.given_mean, layer.traits.given_std, layer.traits.given_spread
        if start.role == "input" and figures[0] is None:
            parent = layers[layer.parents[0]]
            figures = parent.mean, parent.std, parent.profile.spread
        if start.role == "input" or (figures[0] is not None and not start.parents):
            mean, std, spread = (figure or 0.0 for figure in figures)
            source = start if start.role == "input" else None
            # Unlike the std, the spread across samples does not grow when each channel has its own offset.
            factor = spread / source.profile.spread if source and source.profile.spread > 0 else 1.0
            yield Arrival(position, source, mean, std, factor)


def expected_draws(seen: Pass, guessed: frozenset[str]) -> dict[str, tuple[float, float]]:
    """A model that only ever divides its input, as by 255, expects large values: this mean and std, by input."""
    layers, found = seen.layers, {}
    for position, layer in enumerate(layers if guessed else ()):
        if layer.role == "input" and layer.name in guessed:
            divided = {a.position: a for a in arrivals(layers) if a.source is layer and 0 < a.factor < 1 / _DIVIDED}
            if divided and _readers(seen, position) == divided.keys():
                first = divided[min(divided)]
                found[layer.name] = _rounded(round(-first.mean, 1) / first.factor), _rounded(1 / first.factor)
    return found


def _readers(seen: Pass, source: int) -> set[int]:
    """The layers that get this input, past those that may only rescale it. The loss counts as one."""
    carriers, readers = {source}, set[int]()
    for position, layer in enumerate(seen.layers):
        if not carriers.isdisjoint(layer.parents):
            passes_on = layer.role == "aside" or (_may_rescale(layer) and not layer.bent and len(layer.parents) == 1)
            (carriers if passes_on else readers).add(position)
    return readers if carriers.isdisjoint(seen.sinks) else readers | {len(seen.layers)}


def _rounded(value: float) -> float:
    """The factor comes from a sample."""
    return float(f"{value:z.2g}")


def _may_rescale(layer: Layer) -> bool:
    return layer.role == "other" and not layer.parameters
