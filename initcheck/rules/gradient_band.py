from collections.abc import Iterator
from functools import partial

from initcheck.record import Parameter
from initcheck.rules import remedy
from initcheck.rules.base import Hit, Skipped, factor, needs_forward, needs_gradients, number, ratio, rule
from initcheck.rules.gradients import gradient_stretches
from initcheck.settings import Thresholds
from initcheck.structure import Path, Structure


@rule(anywhere=True)
def gradient_band(model: Structure, limits: Thresholds) -> Iterator[Hit]:
    """Comparable layers get gradients more than 5x apart.

    ## What it checks
    In a plain stack, the activations' gradient at all hidden layers (`gradient_band`). In a model of
    blocks, each weight's gradient times its size against the same role in the blocks on both sides.

    ## Why it matters
    Under one learning rate, some layers learn much more slowly than others.

    ## How to fix it
    Match the weights' scale to the activation, and give one role the same scheme in every block.

    ## When it is fine
    A steady slope along a residual stream gets a note. Pretrained blocks and their adapters are not compared.
    """
    needs_forward(model)
    needs_gradients(model)
    limit, compared = limits.gradient_band, False
    for path in model.main_paths:
        for along in gradient_stretches(model, path):
            compared = True
            if hit := _along(model, path, along, limit):
                yield hit
    for group in {id(group): group for group in model.peers.values()}.values():
        pulls = [(p, model.seen.grad_norms.get(p.name, 0) * p.rms) for p in group if _is_in_fresh_branch(model, p)]
        pulls = [(p, pull) for p, pull in pulls if pull > 0]
        for (_, before), (matrix, pull), (_, after) in zip(pulls, pulls[1:], pulls[2:], strict=False):
            compared = True
            apart = max(pull / max(before, after), min(before, after) / pull)
            if apart > limit and factor(before / after) < 2:
                message = (
                    f"the gradient of {matrix.name} is {number(apart)}x "
                    "away from its role's in the blocks on both sides"
                )
                fix = partial(remedy.redraw, model, matrix, like_peers=True)
                yield Hit("warn", (matrix.name,), message, apart, limit, fix, model.place(matrix), "peers")
    if not compared:
        raise Skipped("no two comparable layers have a gradient")


def _along(model: Structure, path: Path, along: list[tuple[int, float]], limit: float) -> Hit | None:
    (low, least), (high, most) = (min(along, key=lambda pair: pair[1]), max(along, key=lambda pair: pair[1]))
    if not (spread := ratio(most, least)) > limit:
        return None
    message = f"the gradient at {model.layers[high].label} is {number(spread)}x that at {model.layers[low].label}"
    where = (model.blame(low), model.blame(high))
    if path.plain and not model.is_pretrained(low):
        fix = partial(remedy.mend_depth, model, sorted((low, high)))
        return Hit("warn", where, message, spread, limit, fix, min(low, high))
    excuse = "the weights are pretrained" if path.plain else "a slope is usual along a residual stream"
    return Hit("note", where, f"{message}; {excuse}", spread, limit)


def _is_in_fresh_branch(model: Structure, matrix: Parameter) -> bool:
    """An adapter's gradient is set by the layer that it is added to."""
    position, layers = model.place(matrix), model.layers
    if matrix.pretrained or position in model.on_main:
        return False
    while position != model.end and (layers[position].role != "sum" or layers[position].parameters):
        position = model.onward[position]
    return position == model.end or not model.is_pretrained(position)
