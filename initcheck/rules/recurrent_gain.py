from collections.abc import Iterator

from initcheck.rules import remedy
from initcheck.rules.base import SYMPTOMS, Hit, Severity, number, rule
from initcheck.settings import Thresholds
from initcheck.structure import Structure

# The spectral radius above which the state is chaotic or grows. Gates damp it.
_RADIUS = {"relu": 1.6, "tanh": 2.0, "gru": 4.0, "lstm": 4.0}


@rule(explains={*SYMPTOMS, "weight-scale"})
def recurrent_gain(model: Structure, limits: Thresholds) -> Iterator[Hit]:
    """A recurrent matrix amplifies the state at every step.

    ## What it checks
    Its spectral radius, estimated as std times sqrt(width). Over 1.6 for a ReLU RNN, 2 for tanh and 4
    for LSTM and GRU warns; twice that fails.

    ## Why it matters
    The factor compounds over the sequence: the state explodes or saturates, and so does the gradient.

    ## How to fix it
    Make each gate's block orthogonal.
    """
    for matrix in model.fresh_matrices:
        if matrix.use.job == "recurrent" and matrix.use.direct:
            layer = model.layers[model.place(matrix)]
            limit = _RADIUS.get(layer.traits.activation or "", 2.0)
            if matrix.gain > limit:
                message = f"{matrix.name} multiplies the state by about {number(matrix.gain)} at every step"
                severity: Severity = "fail" if matrix.gain > 2 * limit else "warn"
                fix = remedy.redraw(model, matrix)
                yield Hit(severity, (matrix.name,), message, matrix.gain, limit, fix, model.place(matrix))
