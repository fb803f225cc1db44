from collections.abc import Iterator

from initcheck.rules import remedy
from initcheck.rules.base import SYMPTOMS, Hit, number, rule
from initcheck.settings import Thresholds
from initcheck.structure import Structure

_STDS = 25.0


@rule(explains={*SYMPTOMS, "weight-scale", "scheme-mismatch"})
def weight_outliers(model: Structure, limits: Thresholds) -> Iterator[Hit]:
    """A few weights are far larger than the rest.

    ## What it checks
    Values more than 25 stds out in a fresh matrix or embedding, the std taken from the median. When
    they hold too little of the variance to matter, it is a note.

    ## Why it matters
    Those few weights decide the layer's output. The usual cause is truncated-normal sampling done in
    bfloat16, which puts some values on the bounds.

    ## How to fix it
    Draw in float32, then cast.
    """
    for matrix in (*model.fresh_matrices, *model.fresh_tables):
        if matrix.outlier > _STDS and matrix.trainable and matrix.use.direct:
            message = f"{matrix.name} has values {number(matrix.outlier)} stds out"
            swamped = matrix.std > 1.25 * matrix.robust_std or matrix.outlier**2 > matrix.size / 10
            fix = f"w = {remedy.tensor(matrix.name)}; w.data.copy_(torch.randn(w.shape) * {matrix.robust_std:.2g})"
            yield Hit(
                "warn" if swamped else "note", (matrix.name,), message, matrix.outlier, _STDS, fix, model.place(matrix)
            )
