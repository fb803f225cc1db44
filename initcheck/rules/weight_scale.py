import math
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from statistics import median

from initcheck.record import LARGEST_GAIN, Parameter
from initcheck.rules import remedy
from initcheck.rules.base import SYMPTOMS, Hit, factor, number, rule
from initcheck.settings import Thresholds
from initcheck.structure import Structure, role_of

_SMALLEST_GAIN = 0.03
_AMONG_PEERS = 6.0
_MANY = 6


@rule(explains={*SYMPTOMS, "scheme-mismatch", "drowned-term"})
def weight_scale(model: Structure, limits: Thresholds) -> Iterator[Hit]:
    """A matrix is far too large or too small, for its fans or beside its role in other blocks.

    ## What it checks
    Its gain, std times sqrt(fan): over 5 or under 0.03 by whichever fan is kinder. And its std against
    the same matrix in the other blocks: 6x from their median, or 18x where their shapes differ.
    It warns, and fails when six or more
    layers of the main path are too small.

    ## Why it matters
    Large weights saturate what follows, and small ones starve it. Behind a norm they look harmless,
    but large ones barely learn, and small ones are overwritten by every step.

    ## How to fix it
    Redraw the matrix at the size that the activation after it calls for.

    ## When it is fine
    A small head, gate or end of a residual branch, and weights that are normalized or rescaled when used.
    """
    judged = [p for p in model.fresh_matrices if p.use.direct and p.std > 0 and not _rescaled(model, p)]
    hits = [hit for matrix in judged if (hit := _for_fans(model, matrix))]
    tiny = [hit for hit in hits if hit.kind == "small" and hit.at in model.on_main]
    if len(tiny) >= _MANY:
        hits = [hit._replace(severity="fail") if hit.kind == "small" else hit for hit in hits]
    flagged = {hit.where[0] for hit in hits}
    hits += [hit for hit in _among_peers(model) if hit.where[0] not in flagged]
    for table in model.fresh_tables:
        if table.rms > LARGEST_GAIN and table.use.direct:
            message = f"{table.name} has std {number(table.std)}, where an embedding calls for 1 or less"
            fix = partial(remedy.redraw, model, table)
            hits.append(Hit("warn", (table.name,), message, table.rms, LARGEST_GAIN, fix, model.place(table), "large"))
    yield from sorted(hits, key=lambda hit: hit.at)


def _among_peers(model: Structure) -> Iterator[Hit]:
    """Against the same shape and role; or, with too few of those, against the role in all shapes."""
    roles = defaultdict(list)
    for matrix in model.matrices:
        if matrix.std > 0:
            roles[role_of(matrix.name), matrix.pretrained].append(matrix)
    for group in (group for group in roles.values() if len(group) > 2):
        shapes = defaultdict(list)
        for matrix in group:
            shapes[matrix.shape].append(matrix.std)
        usual = {shape: median(stds) for shape, stds in shapes.items() if len(stds) > 2}
        any_std, any_gain = median(p.std for p in group), median(p.gain for p in group)
        for matrix in group:
            change, limit = (
                matrix.std / usual.get(matrix.shape, any_std),
                _AMONG_PEERS * (3 if matrix.pretrained else 1),
            )
            if matrix.shape not in usual:
                change, limit = min(change, matrix.gain / any_gain, key=factor), 3 * limit
            position = model.place(matrix)
            if factor(change) > limit and not (change < 1 and position in model.heads):
                size = f"{number(factor(change))}x {'more' if change > 1 else 'less'}"
                message = f"{matrix.name} has std {number(matrix.std)}, {size} than its role has in other blocks"
                fix = partial(remedy.redraw, model, matrix, like_peers=True)
                yield Hit(
                    "warn", (matrix.name,), message, factor(change), limit, fix, position, "peers", shrinks=change < 1
                )


def _rescaled(model: Structure, matrix: Parameter) -> bool:
    after = next(model.following(model.place(matrix)), None)
    adjusted = after is not None and model.layers[after].role == "adjust" and not model.layers[after].parameters
    return adjusted or model.sine_multiplier(model.place(matrix)) != 1


def _input_is_scaled_down(model: Structure, matrix: Parameter) -> bool:
    """By a constant, as before a muP readout: its output is far smaller than its gain would make it."""
    layer = model.layers[model.place(matrix)]
    if model.place(matrix) not in model.heads or layer.role != "weight" or layer.bent or len(layer.parents) != 1:
        return False
    return 0 < layer.rms < model.layers[layer.parents[0]].rms * min(1.0, matrix.gain / LARGEST_GAIN)


def _for_fans(model: Structure, matrix: Parameter) -> Hit | None:
    position, use = model.place(matrix), matrix.use
    low, high = (matrix.rms * math.sqrt(fan) for fan in sorted((use.fan_in, use.fan_out)))
    if low > LARGEST_GAIN and not _input_is_scaled_down(model, matrix):
        kind, value, limit = "large", low, LARGEST_GAIN
    elif high < _SMALLEST_GAIN and not (
        position in model.heads or model.ends_branch(position) or model.is_gate(position)
    ):
        kind, value, limit = "small", high, _SMALLEST_GAIN
    else:
        return None
    wanted = remedy.conventional_std(model, matrix)
    message = (
        f"{matrix.name} has std {number(matrix.std)}, where a fan-in of {use.fan_in:g} calls for about {number(wanted)}"
    )
    peer = remedy.peer_std(model, matrix)
    fix = partial(remedy.redraw, model, matrix, like_peers=bool(peer and factor(peer / matrix.std) > _AMONG_PEERS))
    hidden = model.normalized_at_once(position) and model.scale_is_removed(position)  # so it explains no later fault
    return Hit("warn", (matrix.name,), message, value, limit, fix, position, kind, mild=hidden, shrinks=kind == "small")
