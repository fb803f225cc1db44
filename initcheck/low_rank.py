"""LoRA adapters in a dataflow: two thin matrices in a row, beside a frozen or pretrained layer."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import permutations
from typing import NamedTuple

from initcheck.record import Layer, Parameter


class Adapter(NamedTuple):
    base: Parameter
    down: Parameter
    up: Parameter
    position: int  # of the second matrix
    change: float  # the update against the base layer's output, both as RMS


def adapters(layers: Sequence[Layer], parameters: Mapping[str, Parameter]) -> Iterator[Adapter]:
    def unscaled(position: int) -> int:
        while layers[position].role in ("adjust", "dropout") and len(layers[position].parents) == 1:
            position = layers[position].parents[0]
        return position

    def step_back(position: int) -> tuple[Parameter | None, int]:
        """A weight layer's matrix and input."""
        layer = layers[position]
        if layer.role != "weight" or len(layer.parents) != 1:
            return None, position
        own = (parameters[name] for name in layer.parameters if name in parameters)
        return next((p for p in own if p.use.job == "matrix"), None), unscaled(layer.parents[0])

    adapted: dict[int, int] = {}  # a sum: its base layer, which a further adapter may be added to
    for position in (p for p, layer in enumerate(layers) if layer.role == "sum" and len(layer.parents) == 2):
        for kept, update in permutations(layers[position].parents):
            base, given = step_back(kept := adapted.get(kept, kept))
            if base and (base.pretrained or not base.trainable) and layers[kept].rms > 0:
                up, middle = step_back(last := unscaled(update))
                down, fork = step_back(middle)
                thin = layers[middle].units < layers[last].units
                if up and down and fork == given and thin and not layers[last].bent:
                    adapted[position] = kept
                    yield Adapter(base, down, up, last, layers[update].rms / layers[kept].rms)
