"""Repairs that touch only the tensors which a finding blames."""

import math
from collections.abc import Iterator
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


def for_matrix(parameter: Parameter, rule: dict[str, Any]) -> dict[str, Any]:
    """A plain matrix may be used as (in, out), which only the probe can tell."""
    by_fans = rule["scheme"] not in ("normal", "zeros")
    return (
        rule | {"transposed": True} if by_fans and parameter.use.unit_axis and len(parameter.shape) in (2, 3) else rule
    )


def _for_cause(model: Structure, cause: Finding) -> Iterator[Choice]:
    named = [model.parameters[place] for place in cause.where if place in model.parameters]
    places = set(cause.where)
    inside = [p for p in model.parameters.values() if p.module in places]
    if cause.rule in _REDRAWN:
        yield from ((parameter.name, _fresh(model, parameter, cause)) for parameter in named)
    if cause.rule in ("uninitialized", "batchnorm-statistics"):
        neutral = {"running_mean": "zeros", "running_var": "ones", "num_batches_tracked": "zeros"}
        yield from (
            (name, {"scheme": neutral[end]}) for name in cause.where if (end := name.rpartition(".")[2]) in neutral
        )
    elif cause.rule == "zero-gradient":
        # Of two zero factors that block each other, the later one stays the gate.
        stuck = [p for p in named if p.rms == 0 and p.use.job == "matrix" and not model.ends_branch(model.place(p))]
        yield from ((p.name, for_matrix(p, remedy.conventional(model, p)[0])) for p in stuck)
    elif cause.rule == "tied-embedding":
        yield named[0].name, _normal(min(0.02, named[0].std / (cause.value or 1)))
    elif cause.rule == "drowned-term":
        smaller = "the fixed term" in cause.message
        yield from (
            (p.name, _normal(p.std * (cause.value or 1) ** (-1 if smaller else 1)))
            for p in inside
            if p.use.job in ("embedding", "matrix")
        )
    elif cause.rule == "active-adapter":
        yield from ((p.name, {"scheme": "zeros"}) for p in inside)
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
    elif cause.rule == "class-prior" and (prior := model.record.loss.prior):
        shares = [float(f"{max(share, 1e-6):.3g}") for share in prior]
        rate = min(shares[1], 1 - 1e-6) if model.record.loss.kind.startswith("bce") else shares
        yield from ((p.name, {"scheme": "class_prior", "prior": rate}) for p in inside if p.use.job == "bias")
    elif cause.rule == "initial-loss" and (position := model.record.loss.scores) is not None:
        head = model.matrix_at(position)
        if head and head.use.direct and 0 < (size := model.layers[position].rms) < math.inf:
            yield head.name, _normal(head.rms * min(0.5, 0.5 / size))
            yield from ((p.name, {"scheme": "zeros"}) for p in inside if p.use.job == "bias")
    elif cause.rule == "gradient-flow":
        yield from ((name, {"scheme": "zeros"}) for name in remedy.last_batch_norms(model))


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
    return _normal(like_peers) if like_peers else for_matrix(parameter, remedy.conventional(model, parameter)[0])


def _normal(std: float) -> dict[str, Any]:
    return {"scheme": "normal", "std": float(f"{std:.2g}")}
