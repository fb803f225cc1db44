"""Schemes for plain stacks so deep that the conventional ones do not train."""

from typing import Any

from initcheck.record import Parameter
from initcheck.repair.recipe import Choices
from initcheck.repair.targeted import for_matrix, may_change, may_redraw
from initcheck.report.report import Report
from initcheck.rules import remedy
from initcheck.rules.signal_lost import kept_along
from initcheck.structure import Path, Structure

_DEEP = 10  # hidden layers
_ALIKE = 0.5  # share of the last hidden layer that still follows the input
_SIGMOID_GAIN = 4.2
_MIRRORED = (*remedy.RELU_LIKE, *remedy.SMOOTH)  # f(x) - f(-x) is linear


def learns_slowly(report: Report) -> bool:
    """A deep stack whose samples grow alike crosses no limit, and still takes long to tell them apart."""
    model = report.structure
    return model is not None and any(
        len(_stack(model, path)) >= _DEEP and kept_along(model, path)[-1][1] < _ALIKE
        for path in model.main_paths
        if path.plain
    )


def choices(report: Report) -> Choices:
    """`report` is of the conventional start."""
    model = report.structure
    assert model is not None
    found: Choices = {}
    for path in model.main_paths:
        stack = _stack(model, path) if path.plain else []
        names = [remedy.activation_of(model, matrix)[0] for matrix in stack]
        if "sigmoid" in names and report.causes:
            found |= _for_sigmoids(model, stack, names)
        elif len(stack) >= _DEEP and (report.causes or learns_slowly(report)):
            found |= _orthogonal(model, stack, names)
    return found


def _stack(model: Structure, path: Path) -> list[Parameter]:
    matrices = [model.matrix_at(p) for p in path.layers if model.layers[p].role in ("weight", "adjust")]
    return list({m.name: m for m in matrices if m and m.use.job == "matrix" and may_redraw(model, m)}.values())


def _is_convolution(matrix: Parameter) -> bool:
    return len(matrix.shape) > 2 and matrix.shape[1] > 1


def _for_sigmoids(model: Structure, stack: list[Parameter], names: list[str]) -> Choices:
    """A sigmoid is about 0.5 + x / 4: the gain undoes the quarter, and the next bias the half."""
    found: Choices = {}
    for matrix, before in zip(stack, ["", *names], strict=False):
        position = model.place(matrix)
        if before != "sigmoid" and position in model.heads:
            continue
        scheme = "delta_orthogonal" if _is_convolution(matrix) and before else "orthogonal"
        found[matrix.name] = for_matrix(
            matrix, {"scheme": scheme, "gain": _SIGMOID_GAIN if before == "sigmoid" else 1.0}
        )
        bias = matrix.name.removesuffix("weight") + "bias"
        if (
            before == "sigmoid"
            and bias in model.parameters
            and not matrix.use.unit_axis
            and may_change(model, model.parameters[bias])
        ):
            found[bias] = {"scheme": "centred_bias"}
    return found


def _orthogonal(model: Structure, stack: list[Parameter], names: list[str]) -> Choices:
    paired = [
        name in _MIRRORED and matrix.shape[matrix.use.unit_axis] % 2 == 0
        for matrix, name in zip(stack, names, strict=True)
    ]
    found: Choices = {}
    for index, matrix in enumerate(stack):
        given, gives = index > 0 and paired[index - 1], paired[index]
        rule: dict[str, Any]
        if given or gives:
            rule = {"scheme": "mirrored"} | ({} if given and gives else {"halves": "inputs" if given else "outputs"})
            slope = remedy.activation_of(model, stack[index - 1])[1] if given else 0
            rule |= {"gain": round(1 / (1 + slope), 3)} if slope else {}
        elif model.place(matrix) in model.heads or names[index] in _MIRRORED:
            continue
        else:
            rule = {"scheme": "delta_orthogonal" if _is_convolution(matrix) and index else "orthogonal"}
            rule |= {"gain": _NEAR_LINEAR[names[index]]} if names[index] in _NEAR_LINEAR else {}
        found[matrix.name] = for_matrix(matrix, rule)
    return found


_NEAR_LINEAR = {"tanh": 1.15, "elu": 1.2}  # what holds a small signal's size, which gain 1 lets fade
