import math
from collections.abc import Iterator

from initcheck.rules import remedy
from initcheck.rules.base import Hit, factor, number, ratio, rule
from initcheck.settings import Thresholds
from initcheck.structure import Structure

_FIXED_TERM = 8.0
_SIGNAL, _LOOKUP = 100.0, 20.0
_PRETRAINED = 10.0


@rule(explains={"signal-lost"})
def drowned_term(model: Structure, limits: Thresholds) -> Iterator[Hit]:
    """One term of a sum is too small to matter beside the other.

    ## What it checks
    A fixed term, such as a sinusoidal position code, that is 8x smaller than the signal it is added to.
    And a signal that is 100x smaller than a term that does not depend on the input, or 20x for a lookup. It
    fails when a new branch or table is 10x larger than the pretrained signal that it joins, on the way to more
    pretrained layers.

    ## Why it matters
    A fixed term cannot grow, so the model starts nearly blind to it. The usual cause is an N(0, 1)
    embedding multiplied by sqrt(width). Tokens at 0.02 under a position table left at N(0, 1) may never learn.
    Pretrained layers that read only noise are as good as random.

    ## How to fix it
    Draw the embedding with std 1 / sqrt(width), or drop the multiplier. Draw tables that are added at one size.

    ## When it is fine
    A small learned position table or residual branch grows as needed.
    """
    yield from _over_pretrained(model)
    for position in sorted(model.live):
        layer, parents = model.layers[position], model.feeding(position)
        if layer.role != "sum" or len(parents) != 1 or model.is_pretrained(position):
            continue
        signal, fixed, source = model.layers[parents[0]], layer.traits.fixed_term, model.matrix_at(position)
        other = math.sqrt(max(layer.rms**2 - signal.rms**2, 0)) if layer.rms < 1e100 else 0
        most = _LOOKUP if source and source.use.job == "embedding" else _SIGNAL
        if fixed and signal.rms > _FIXED_TERM * fixed:
            share, limit = signal.rms / fixed, _FIXED_TERM
        elif other > most * signal.rms > 0 and position in model.on_main:
            share, limit = signal.rms / other, 1 / most
        else:
            continue
        size = f"{number(factor(share))}x {'larger' if share > 1 else 'smaller'}"
        message = f"{signal.label} is {size} than the term added to it, so one drowns the other"
        fix = ""
        if source:
            weight, std = remedy.evened(model, source, share)
            fix = f"nn.init.normal_({remedy.tensor(weight.name)}, std={std:.2g})"
        yield Hit("warn", (model.blame(parents[0]),), message, share, limit, fix, position)


def _over_pretrained(model: Structure) -> Iterator[Hit]:
    layers = model.record.start.layers
    to_pretrained = model.upstream(tuple(model.place(p) for p in model.matrices if p.pretrained))
    for position in sorted(to_pretrained & model.live):
        if layers[position].role != "sum" or len(parents := layers[position].parents) != 2:
            continue
        old, new = sorted(parents, key=lambda parent: layers[parent].rms)
        share, source = ratio(layers[new].rms, layers[old].rms), model.matrix_at(new)
        over_trained = layers[old].from_input and model.is_pretrained(old) and not model.is_pretrained(new)
        # A pretrained branch may be far smaller than the stream that it reads.
        if over_trained and source and _PRETRAINED < share < math.inf and new not in model.upstream((old,)):
            message = f"{layers[new].label} is {number(share)}x larger than the pretrained signal that it is added to"
            fix = f"nn.init.normal_({remedy.tensor(source.name)}, std={source.std / share / 10:.2g})  # or zeros"
            yield Hit("fail", (model.blame(new),), message, share, _PRETRAINED, fix, position, "pretrained")
