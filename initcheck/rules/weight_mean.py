import math
from collections.abc import Iterator
from functools import partial

from initcheck.record import Parameter
from initcheck.rules import remedy
from initcheck.rules.base import SYMPTOMS, Hit, number, rule
from initcheck.settings import Thresholds
from initcheck.structure import Structure

_SHIFT = 0.5  # stds
_EVIDENCE = 6.0  # standard errors
_LITTLE = 0.1


@rule(explains={*SYMPTOMS, "weight-scale", "scheme-mismatch", "recurrent-gain"})
def weight_mean(model: Structure, limits: Thresholds) -> Iterator[Hit]:
    """A matrix's weights are not centred on zero.

    ## What it checks
    A mean beyond half a std, or one that adds up over the fan-in to several times the random part.
    It fails when that holds for most hidden layers, and warns otherwise, or where a LayerNorm
    after the layer subtracts the shared part again.

    ## Why it matters
    The mean adds up over all inputs while the random part grows only with their square root, so every
    unit computes much the same sum. The usual cause is `torch.rand` in place of `torch.randn`.

    ## How to fix it
    Draw from a distribution with mean 0.

    ## When it is fine
    The end of a branch that adds a tenth or less to the path beside it starts as good as at zero, as the spectral
    weights of a Fourier neural operator do.
    """
    shifted = [matrix for matrix in model.fresh_matrices if matrix.trainable and _is_shifted(matrix)]
    shifted = [p for p in shifted if p.use.fan_out > 1]  # one unit has none to resemble
    shifted = [p for p in shifted if not _adds_little(model, model.place(p))]
    hidden = {p.name for p in model.fresh_matrices if model.place(p) not in model.heads}
    widespread = sum(p.name in hidden and not _centred(model, p) for p in shifted) > max(1, len(hidden) / 2)
    for matrix in shifted:
        message = (
            f"{matrix.name} has mean {number(matrix.mean)} against std {number(matrix.std)}, "
            "so its units all follow the sum of their inputs"
        )
        fix = partial(remedy.redraw, model, matrix, like_peers=True)
        shift = abs(matrix.mean) / matrix.std
        yield Hit("fail" if widespread else "warn", (matrix.name,), message, shift, _SHIFT, fix, model.place(matrix))


def _adds_little(model: Structure, position: int) -> bool:
    if not model.ends_branch(position):
        return False
    while model.layers[joined := model.onward[position]].role != "sum" or len(model.feeding(joined)) < 2:
        position = joined
    return model.layers[position].rms < _LITTLE * model.layers[joined].rms


def _centred(model: Structure, matrix: Parameter) -> bool:
    position = model.place(matrix)
    norm = model.next_norm[position]
    over_units = norm is not None and not (norm.traits.over_batch or norm.traits.over_positions)
    return over_units and model.normalized_at_once(position)


def _is_shifted(matrix: Parameter) -> bool:
    if not matrix.std > 0 or matrix.zeros > 0.6 or matrix.is_designed:  # a sparse matrix may be positive by design
        return False
    shift = abs(matrix.mean) / matrix.std
    return shift * math.sqrt(matrix.size) > _EVIDENCE and (shift > _SHIFT or shift * math.sqrt(matrix.use.fan_in) > 4)
