"""What a model makes of its input before the first weights, where that is only a change of scale and mean."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from initcheck.record import Layer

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


def expected_draws(layers: Sequence[Layer], guessed: frozenset[str]) -> dict[str, tuple[float, float]]:
    """A model that divides its input, as by 255, expects large values. The mean and std that it would standardize."""
    by_input = defaultdict(list)
    for arrival in arrivals(layers) if guessed else ():
        if arrival.source and arrival.source.name in guessed:
            by_input[arrival.source.name].append(arrival)
    return {
        name: (_rounded(round(-found[0].mean, 1) / found[0].factor), _rounded(1 / found[0].factor))
        for name, found in by_input.items()
        if all(0 < arrival.factor < 1 / _DIVIDED for arrival in found)
    }


def _rounded(value: float) -> float:
    """The factor comes from a sample."""
    return float(f"{value:z.2g}")


def _may_rescale(layer: Layer) -> bool:
    return layer.role == "other" and not layer.parameters
