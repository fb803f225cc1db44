"""Repairs that touch only the tensors which a finding blames."""

import math
from collections.abc import Iterator
from itertools import islice
from typing import Any

from initcheck.findings import Finding
from initcheck.record import Parameter
from initcheck.repair.recipe import Choices
from initcheck.report.report import Report
from initcheck.rules import remedy
from initcheck.structure import Structure

_REDRAWN = (
    "uninitialized",
    "symmetry",
    "weight-mean",
    "weight-outliers",
    "weight-scale",
    "recurrent-gain",
    "norm-gain",
    "identical-shards",
    "replicas-differ",
    "cloned-layers",
)
Choice = tuple[str, dict[str, Any]]


def choices(report: Report) -> Choices:
    model = report.structure
    assert model is not None
    found = dict(choice for cause in report.causes for choice in _for_cause(model, cause))
    return {
        name: rule
        for name, rule in found.items()
        if name not in model.parameters or may_change(model, model.parameters[name])
    }


def may_change(model: Structure, parameter: Parameter) -> bool:
    return parameter.name in model.record.unfilled or (parameter.trainable and not parameter.pretrained)


def may_redraw(model: Structure, matrix: Parameter) -> bool:
    """Not one that is rescaled when used, whose size has a meaning of its own. Weight norm's is known."""
    known = matrix.use.direct or matrix.name.endswith(("original1", "weight_v"))
    return may_change(model, matrix) and known


def for_matrix(parameter: Parameter, rule: dict[str, Any]) -> dict[str, Any]:
    """A plain matrix may be used as (in, out), which only the probe can tell."""
    flipped = parameter.use.unit_axis == 1 and len(parameter.shape) == 2 and rule["scheme"] != "normal"
    return rule | {"transposed": True} if flipped else rule


def usual_rule(model: Structure, weight: Parameter) -> dict[str, Any]:
    """The conventional scheme; as a plain std where the shape alone would give the wrong fans."""
    axes, convolves = len(weight.shape), model.layers[model.place(weight)].traits.convolves
    if weight.use.masked or axes < 2 or (axes > 2 and not convolves):
        return _normal(remedy.conventional_std(model, weight))
    return for_matrix(weight, remedy.conventional(model, weight)[0])


def _for_cause(model: Structure, cause: Finding) -> Iterator[Choice]:
    named = [model.parameters[place] for place in cause.where if place in model.parameters]
    places, loss = set(cause.where), model.record.loss
    inside = [p for p in model.parameters.values() if p.module in places]
    if cause.rule in _REDRAWN:
        yield from ((parameter.name, _fresh(model, parameter, cause)) for parameter in named)
    if cause.rule in ("uninitialized", "batchnorm-statistics"):
        neutral = {"running_mean": "zeros", "running_var": "ones", "num_batches_tracked": "zeros"}
        yield from (
            (name, {"scheme": neutral[end]}) for name in cause.where if (end := name.rpartition(".")[2]) in neutral
        )
    elif cause.rule == "zero-gradient":
        yield from _for_stuck_zeros(model, [p for p in named if p.rms == 0])
    elif cause.rule == "tied-embedding":
        std = min(0.02, named[0].std / (cause.value or 1))
        yield from ((table.name, _normal(std)) for table in model.fresh_tables if table.std > named[0].std / 10)
    elif cause.rule == "drowned-term":
        evened = (remedy.evened(model, p, cause.value or 1) for p in inside if p.use.job in ("embedding", "matrix"))
        yield from ((weight.name, _normal(std)) for weight, std in evened)
    elif cause.rule == "attention-saturated":  # matrices get the conventional scheme with all the others
        yield from ((p.name, usual_rule(model, p)) for p in inside if p.use.job == "embedding")
    elif cause.rule == "active-adapter":
        yield from ((p.name, {"scheme": "zeros"}) for p in (*named, *inside))
    elif cause.rule == "forget-gate":
        steps = max(layer.traits.steps for layer in model.layers if layer.traits.forget_bias is not None)
        lstms = [
            p
            for p in model.parameters.values()
            if p.name in places or p.module in places or ("." not in p.name and "bias_" in p.name)
        ]
        yield from (
            (p.name, {"scheme": "forget_bias", "value": 1 if steps < 30 else 2}) for p in lstms if p.use.job == "bias"
        )
    elif cause.rule == "class-prior" and (prior := loss.prior):
        rarest = min(share for share in prior if share)  # a class that this batch lacks is rare, not impossible
        shares = [float(f"{share or 0.1 * rarest:.3g}") for share in prior]
        rate = shares if loss.over_classes else min(shares[1], 1 - 1e-6)
        yield from ((p.name, {"scheme": "class_prior", "prior": rate}) for p in inside if p.use.job == "bias")
    elif cause.rule == "initial-loss" and (position := (loss.silenced or loss).scores) is not None:
        head = model.matrix_at(model.largest_term(position))
        if head and head.use.direct and 0 < (size := model.layers[position].rms) < math.inf:
            yield head.name, _normal(head.rms * min(0.5, 0.5 / size))
            yield from ((p.name, {"scheme": "zeros"}) for p in inside if p.use.job == "bias")
    elif cause.rule == "gradient-flow" and named and all(p.rms == 0 for p in named):  # zeros scaled to unit length
        yield from ((p.name, usual_rule(model, p)) for p in named)
    elif cause.rule == "gradient-flow":
        yield from ((name, {"scheme": "zeros"}) for name in remedy.last_batch_norms(model))


def _for_stuck_zeros(model: Structure, zeros: list[Parameter]) -> Iterator[Choice]:
    """Of two zero factors that block each other, the later one stays the gate."""
    gains = [p for p in zeros if p.use.job == "gain"]
    gated = {model.place(gain) for gain in gains}
    matrices = [p for p in zeros if p.use.job == "matrix"]
    for matrix in matrices:
        position = model.place(matrix)
        if not (model.ends_branch(position) and gated.isdisjoint(islice(model.following(position), 2))):
            yield matrix.name, usual_rule(model, matrix)
    if not matrices:
        yield from ((gain.name, {"scheme": "ones"}) for gain in gains)


def _fresh(model: Structure, parameter: Parameter, cause: Finding) -> dict[str, Any]:
    if parameter.use.job not in ("matrix", "recurrent", "embedding"):
        return (
            _normal(0.02)
            if len(parameter.shape) > 1 and parameter.use.job != "gain"
            else {"scheme": "ones" if parameter.use.job == "gain" else "zeros"}
        )
    if cause.rule in ("cloned-layers", "weight-outliers"):  # the size was meant
        return _normal(parameter.robust_std if cause.rule == "weight-outliers" else parameter.std)
    like_peers = parameter.use.job == "matrix" and remedy.peer_std(model, parameter, without=cause.where)
    return _normal(like_peers) if like_peers else usual_rule(model, parameter)


def _normal(std: float) -> dict[str, Any]:
    return {"scheme": "normal", "std": float(f"{std:.2g}")}
