"""The conventional scheme for every weight, from the activation that really follows it."""

import math
from collections.abc import Mapping
from statistics import median

from initcheck.record import Parameter
from initcheck.repair.recipe import Choices
from initcheck.repair.targeted import may_change, may_redraw, usual_rule
from initcheck.report.report import Report
from initcheck.rules import remedy
from initcheck.structure import Structure

_OF_THE_WHOLE = (
    "scheme-mismatch",
    "activation-jump",
    "activation-drift",
    "activation-mean",
    "dead-relu",
    "saturation",
    "attention-saturated",
    "signal-lost",
    "token-collapse",
    "dtype-range",
    "gradient-flow",
    "gradient-band",
    "input-scale",
    "initial-loss",
)
_OF_ONE_WEIGHT = ("uninitialized", "symmetry", "weight-mean", "weight-scale")


def is_called_for(report: Report, targeted: Choices) -> bool:
    """When a finding concerns the flow as a whole, or most weights are at fault."""
    model = report.structure
    assert model is not None
    at_fault = {place for cause in report.causes if cause.rule in _OF_ONE_WEIGHT for place in cause.where}
    hidden = [p for p in model.matrices if model.place(p) not in model.heads]
    if sum(p.name in at_fault for p in hidden) >= len(hidden) / 2 > 0:
        return True
    untried = {name for name in targeted if model.parameters.get(name) and model.parameters[name].rms != 0}
    local = {"initial-loss", "gradient-flow"} if untried else set()
    return any(cause.rule in _OF_THE_WHOLE and cause.rule not in local for cause in report.causes)


def fails_as_a_whole(report: Report) -> bool:
    return any(finding.rule in _OF_THE_WHOLE and finding.severity == "fail" for finding in report.findings)


def choices(report: Report, targeted: Choices) -> Choices:
    model = report.structure
    assert model is not None
    blamed = {place for cause in report.causes for place in cause.where}
    mostly_zero = sum(p.rms == 0 for p in model.matrices) > len(model.matrices) / 2
    gates = set() if mostly_zero else set(model.record.gates) - blamed
    usual_gain = median([matrix.gain for matrix in model.matrices] or [0])
    found = dict(targeted)
    redrawn = set()
    for matrix in model.matrices:
        small_head = model.place(matrix) in model.heads and 0 < matrix.gain < usual_gain / 10 < 0.2
        meant = small_head or (matrix.is_designed and blamed.isdisjoint((matrix.name, matrix.module)))
        if may_redraw(model, matrix) and matrix.name not in gates and not (meant or _picks_frequencies(model, matrix)):
            found[matrix.name] = usual_rule(model, matrix)
            redrawn.add(model.place(matrix))
    for parameter in model.parameters.values():
        position = model.place(parameter)
        if parameter.name in targeted or not may_change(model, parameter):
            continue
        if parameter.use.job == "bias" and (position in redrawn or position - 1 in redrawn):
            if not _bias_is_meant(model, parameter):
                found[parameter.name] = {"scheme": "zeros"}
        elif parameter.use.job == "embedding" and not 1e-3 < parameter.std < 3 and mostly_zero | (parameter.rms > 0):
            found[parameter.name] = remedy.conventional(model, parameter)[0]
    return found


def _picks_frequencies(model: Structure, matrix: Parameter) -> bool:
    """A first layer before a sine is large on purpose."""
    position = model.place(matrix)
    after = model.activation_after(position)
    return bool(after and after.sets_scale) and not any(map(model.matrix_at, model.feeding(position)))


def _bias_is_meant(model: Structure, bias: Parameter) -> bool:
    """A class prior, an open forget gate, a gate's offset, or a step size behind softplus."""
    position = model.place(bias)
    if position in model.heads:
        return bias.std > 0.5 if model.record.loss.kind == "cross_entropy" else bias.constant and -8 < bias.mean < -1
    if model.layers[position].role == "recurrent":
        return (model.layers[position].traits.forget_bias or 0) > 0.5
    after = next((p for p in model.following(position) if model.layers[p].role == "activation"), None)
    adjacent = after is not None and model.layers[after] is model.activation_after(position)
    return (
        adjacent
        and after is not None
        and (model.is_gate(after) or model.layers[after].traits.activation == "softplus")
        and bias.rms > 0.5
    )


def target_sizes(model: Structure, chosen: Choices) -> dict[str, float]:
    """The RMS that each redrawn layer's output should have, where no norm sets it."""
    sizes = {}
    for matrix in model.matrices:
        position, rule = model.place(matrix), chosen.get(matrix.name, {})
        layer = model.layers[position]
        own_module = layer.role == "weight" and layer.name == layer.module
        if rule.get("scheme") in ("he", "xavier", "lecun") and own_module and not model.normalized_at_once(position):
            sizes[layer.module] = rule.get("gain", 1.0) * (math.sqrt(2) if rule["scheme"] == "he" else 1)
    return sizes


def scaled(chosen: Choices, factors: Mapping[str, float]) -> Choices:
    def gain(name: str, rule: dict) -> dict:
        factor = factors.get(
            name.partition(".parametrizations.")[0].removesuffix(".weight").removesuffix(".weight_v"), 1
        )
        return rule if factor == 1 else rule | {"gain": float(f"{rule.get('gain', 1) * factor:.3g}")}

    return {
        name: gain(name, rule) if rule["scheme"] in ("he", "xavier", "lecun") else rule for name, rule in chosen.items()
    }
