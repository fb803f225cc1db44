"""Branches that are the whole network, since nothing that learns goes round them. They are judged as if alone."""

from collections import Counter
from collections.abc import Iterable
from functools import reduce
from operator import and_, or_

from initcheck.record import MIXING
lazy from initcheck.structure import Path, Structure

_DEEP = 6  # weight layers; fewer may well start small on purpose, as an adapter or a detector's head does


def whole_networks(model: Structure, paths: list[Path]) -> set[Path]:
    """One network in a loop over frames or views. If deep, also f in `x + f(x)`, and the members of an ensemble."""
    own = _weights(model)
    weights = {path: {own[position] for position in path.layers if position in own} for path in paths}
    on_main = {number for path in paths if path.main for number in weights[path]}
    branches = {path: _bits(numbers) for path, numbers in weights.items() if numbers and numbers.isdisjoint(on_main)}
    if not branches:
        return set()
    always, if_any = _on_every_route(model, own, strict=True), _on_every_route(model, own, strict=False)
    shared = _bits(number for number, calls in Counter(own.values()).items() if calls > 1)

    def is_whole(path: Path, bits: int) -> bool:
        alone = not bits & ~if_any or (not bits & shared and _ends_side_by_side(model, path))
        return not bits & ~always or (alone and bits.bit_count() >= _DEEP)

    return {path for path, bits in branches.items() if is_whole(path, bits)}


def _ends_side_by_side(model: Structure, path: Path) -> bool:
    """It is the only way to its part of the output."""
    if (join := model.onward[path.layers[-1]]) == model.end or model.mixed_later[join]:
        return False
    return model.layers[join].role == "other" and not model.layers[join].bent and model.children[join] == [model.end]


def _weights(model: Structure) -> dict[int, int]:
    """A number for each layer that mixes features, which the other calls of its weights share."""
    numbers: dict[tuple[str, ...], int] = {}
    return {
        position: numbers.setdefault(layer.parameters, len(numbers))
        for position, layer in enumerate(model.layers)
        if layer.parameters and layer.role in MIXING
    }


def _bits(numbers: Iterable[int]) -> int:
    """As a set that is cheap to keep for every layer."""
    return sum(1 << number for number in numbers)


def _on_every_route(model: Structure, own: dict[int, int], *, strict: bool) -> int:
    """The weights on each route from an input to the loss.

    Unless `strict`, a factor without weights is no way round them. Nor, after the last weights, is any other factor,
    or a route that meets none.
    """
    met: dict[int, int] = {}
    raw: set[int] = set()

    def on_all_to(parents: list[int], position: int) -> int:
        late = not (strict or model.mixed_later[position] or position in own)
        multiplies = not strict and position != model.end and model.layers[position].role == "product"
        counted = set(parents) - raw if late or multiplies else parents
        return reduce(or_ if late and multiplies else and_, (met[parent] for parent in counted)) if counted else 0

    for position in sorted(model.live):
        parents = model.feeding(position)
        met[position] = on_all_to(parents, position) | (1 << own[position] if position in own else 0)
        if position not in own and raw.issuperset(parents):
            raw.add(position)
    return on_all_to([sink for sink in model.seen.sinks if model.layers[sink].from_input], model.end)
