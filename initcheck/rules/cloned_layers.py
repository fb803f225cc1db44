from collections.abc import Iterator

from initcheck.record import Parameter
from initcheck.rules import remedy
from initcheck.rules.base import Hit, rule
from initcheck.settings import Thresholds
from initcheck.structure import Structure


@rule()
def cloned_layers(model: Structure, limits: Thresholds) -> Iterator[Hit]:
    """Different layers start with the same random weights.

    ## What it checks
    Trainable matrices of one shape whose means and stds are equal to the last digit.

    ## Why it matters
    `nn.TransformerEncoder` and `copy.deepcopy` copy one draw into every block. The blocks' effects then
    line up instead of averaging out, and an ensemble's members learn the same thing.

    ## How to fix it
    Redraw the weights after copying.
    """
    first: dict[tuple, Parameter] = {}
    for matrix in model.fresh_matrices:
        random = matrix.std > 0 and matrix.zeros < 0.4 and 0 < abs(matrix.mean) < matrix.std / 2
        if random and matrix.trainable:
            original = first.setdefault((matrix.shape, matrix.mean, matrix.std), matrix)
            if original is not matrix:
                fix = f"nn.init.normal_({remedy.tensor(matrix.name)}, std={matrix.std:.3g})"
                yield Hit(
                    "warn",
                    (matrix.name,),
                    f"{matrix.name} is a copy of {original.name}",
                    fix=fix,
                    at=model.place(matrix),
                )
