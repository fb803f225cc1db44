"""Where the routes from a layer to the loss come together again."""

from initcheck.record import MIXING
lazy from initcheck.structure import Structure


def onward(model: Structure) -> tuple[list[int], set[int]]:
    """For each layer, the first that every route from it to the loss passes through. Also the layers with a tap.

    A tap is a way from a hidden layer to the loss with no weights on it, as a returned feature or a router's
    balancing term has. It is no route, since it would cut the network in two.
    """

    def learns(child: int) -> bool:
        return child != model.end and (model.layers[child].role in MIXING or model.mixed_later[child])

    found, tapped = [model.end] * (model.end + 1), set()
    for position in sorted(model.live, reverse=True):
        children = model.children[position]
        # A sine and a cosine of the same values are one step.
        waves = all(child != model.end and model.layers[child].traits.activation == "sin" for child in children)
        found[position] = _meeting(children[:1] if waves else children, found)
        if found[position] == model.end and 0 < len(going_on := list(filter(learns, children))) < len(children):
            found[position] = _meeting(going_on, found)
            tapped.add(position)
    return found, tapped


def _meeting(children: list[int], onward: list[int]) -> int:
    meeting, *others = children
    for other in others:
        while meeting != other:
            meeting, other = (onward[meeting], other) if meeting < other else (meeting, onward[other])
    return meeting
