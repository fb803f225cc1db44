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
    last = found.copy()  # for each layer, the last on its way to the loss

    def meeting(children: list[int]) -> int:
        at, *others = children
        if any(last[other] != last[at] for other in others):  # this spares a walk through all later layers
            return model.end
        for other in others:
            while at != other:
                at, other = (found[at], other) if at < other else (at, found[other])
        return at

    for position in sorted(model.live, reverse=True):
        children = model.children[position]
        # A sine and a cosine of the same values are one step.
        waves = all(child != model.end and model.layers[child].traits.activation == "sin" for child in children)
        after = meeting(children[:1] if waves else children)
        if after == model.end and 0 < len(going_on := list(filter(learns, children))) < len(children):
            after = meeting(going_on)
            tapped.add(position)
        found[position], last[position] = after, position if after == model.end else last[after]
    return found, tapped
