"""The places in a dataflow, besides a head and the end of a branch, where weights may start at zero."""

from itertools import takewhile

from initcheck.record import MIXING
lazy from initcheck.structure import Structure

_LINEAR = ("weight", "adjust", "pool", "other")


def bypassed(model: Structure) -> set[int]:
    """Zero weights that the signal goes round, as in a flow's coupling, and what is made of their output alone."""
    if not (closed := _closed(model)):
        return set()
    found, read_by_loss = set(), model.upstream(model.seen.sinks, up_to=MIXING)
    for position, layer in enumerate(model.layers):
        if position in closed and (reader := _first_reader(model, position)) is not None:
            signals = (model.record.start.layers[parent].signal for parent in model.feeding(reader))
            if position in read_by_loss or any(signal > 0 for signal in signals):
                found.add(position)
        elif layer.role not in MIXING and (parents := model.feeding(position)) and found.issuperset(parents):
            found.add(position)
    return found


def linear_tails(model: Structure) -> set[int]:
    """Zero weights and all that follows them, where that is linear, as an upsampling is."""

    def is_linear(position: int) -> bool:
        return model.layers[position].role in _LINEAR and not model.layers[position].bent

    found: set[int] = set()
    for position in _closed(model) & model.on_main:
        tail = [position, *takewhile(is_linear, model.following(position))]
        if model.layers[position].role == "weight" and model.children[tail[-1]] == [model.end]:
            found.update(tail)
    return found


def _closed(model: Structure) -> set[int]:
    gates = set(model.record.gates)
    layers = enumerate(model.layers) if gates else ()
    return {position for position, layer in layers if layer.role in MIXING and not gates.isdisjoint(layer.parameters)}


def _first_reader(model: Structure, position: int) -> int | None:
    """The first weights that this layer's output reaches."""
    reached = {position}
    for later in range(position + 1, model.end):
        if not reached.isdisjoint(model.layers[later].parents):
            if model.layers[later].role in MIXING:
                return later
            reached.add(later)
    return None
