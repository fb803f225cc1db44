"""Branches that are the whole network: f in `x + f(x)`, in `x * f(x)`, and in a loop over a clip's frames.

Nothing that learns goes round them, so they are judged as they would be alone.
"""

from collections import Counter
from functools import reduce
from operator import and_

from initcheck.record import MIXING
lazy from initcheck.structure import Path, Structure


def whole_networks(model: Structure, paths: list[Path]) -> set[Path]:
    """Branches whose last weights lie on every route to the loss, or to their own part of the output."""
    own = _weights(model)
    weights = {path: [own[position] for position in path.layers if position in own] for path in paths}
    if not (branches := [path for path in paths if weights[path] and not path.main]):
        return set()
    on_main = sum({bit for path in paths if path.main for bit in weights[path]})
    unavoidable = _on_every_route(model, own) & ~on_main
    calls = Counter(own.values())
    alone = {path for path in branches if calls[weights[path][-1]] == 1 and _ends_side_by_side(model, path)}
    return alone | {path for path in branches if weights[path][-1] & unavoidable}


def _ends_side_by_side(model: Structure, path: Path) -> bool:
    """As the members of an ensemble are stacked."""
    if (join := model.onward[path.layers[-1]]) == model.end or model.mixed_later[join]:
        return False
    return model.layers[join].role == "other" and not model.layers[join].bent and model.children[join] == [model.end]


def _weights(model: Structure) -> dict[int, int]:
    """A bit for each layer that mixes features, which the other calls of its weights share."""
    numbers: dict[tuple[str, ...], int] = {}
    return {
        position: 1 << numbers.setdefault(layer.parameters, len(numbers))
        for position, layer in enumerate(model.layers)
        if layer.parameters and layer.role in MIXING
    }


def _on_every_route(model: Structure, own: dict[int, int]) -> int:
    """From an input to the loss. A route that meets no weight at all does not count."""
    met: dict[int, int] = {}
    raw: set[int] = set()

    def on_all_to(parents: list[int], position: int) -> int:
        counted = parents if model.mixed_later[position] or position in own else set(parents) - raw
        return reduce(and_, (met[parent] for parent in counted)) if counted else 0

    for position in sorted(model.live):
        parents = model.feeding(position)
        met[position] = on_all_to(parents, position) | own.get(position, 0)
        if position not in own and raw.issuperset(parents):
            raw.add(position)
    return on_all_to([sink for sink in model.seen.sinks if model.layers[sink].from_input], model.end)
