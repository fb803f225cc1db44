"""Where the routes from a layer to the loss come together again."""

from initcheck.record import MIXING
lazy from initcheck.structure import Structure


def onward(model: Structure) -> list[int]:
    """For each layer, the first that every route from it to the loss passes through."""
    found = [model.end] * (model.end + 1)
    for position in sorted(model.live, reverse=True):
        children = model.children[position]
        # A sine and a cosine of the same values are one step.
        waves = all(child != model.end and model.layers[child].traits.activation == "sin" for child in children)
        found[position] = _meeting(children[:1] if waves else children, found)
    return found


def past_taps(model: Structure) -> dict[int, int]:
    """The same for layers whose routes meet only at the loss, once those that reach it without weights are left out."""

    def learns(child: int) -> bool:
        return child != model.end and (model.layers[child].role in MIXING or model.mixed_later[child])

    found = {}
    for position in model.live:
        if model.onward[position] == model.end and (going_on := list(filter(learns, model.children[position]))):
            found[position] = _meeting(going_on, model.onward)
    return {position: after for position, after in found.items() if after != model.end}


def _meeting(children: list[int], onward: list[int]) -> int:
    meeting, *others = children
    for other in others:
        while meeting != other:
            meeting, other = (onward[meeting], other) if meeting < other else (meeting, onward[other])
    return meeting
