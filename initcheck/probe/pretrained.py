"""Telling trained weights from a fresh draw, where nobody saw them being loaded."""

import math
from collections.abc import Mapping

from initcheck.record import Parameter
from initcheck.structure import role_of

_FRESH, _TRAINED = 1.25, 1.7  # unevenness of the rows' lengths, where independent draws give 1
_EVIDENCE = 6.0  # standard errors
_UNIFORM = -0.9  # a kurtosis that training never leaves


def is_marked_loaded(parameter: object) -> bool:
    """transformers marks what `from_pretrained` filled."""
    return getattr(parameter, "_is_hf_initialized", False)


def looks_trained(parameters: list[Parameter], unevenness: Mapping[str, float]) -> set[str]:
    """In a model that looks trained, all but the layers that look newly drawn."""
    judged = [p for p in parameters if p.name in unevenness and p.size >= 4096]
    frozen = [p for p in judged if not p.trainable]
    if sum(p.size for p in frozen) > sum(p.size for p in judged) / 2:  # new adapters would outnumber them
        judged = frozen
    if not (sum(unevenness[p.name] > _TRAINED for p in judged) > len(judged) / 2 or _norms_have_moved(parameters)):
        return set()
    uneven_roles = {role_of(name) for name, value in unevenness.items() if value >= _FRESH}
    fresh = set()
    for parameter in parameters:
        matrix = parameter.use.job in ("matrix", "recurrent")
        even = unevenness.get(parameter.name, math.inf) < _FRESH and role_of(parameter.name) not in uneven_roles
        untouched = parameter.constant and parameter.size > 1 and parameter.use.job != "unused"
        if untouched or (matrix and (parameter.kurtosis < _UNIFORM or (even and "#" not in role_of(parameter.name)))):
            fresh.add(_part(parameter))
    fresh -= {_part(p) for p in parameters if unevenness.get(p.name, 0) > 2 * _TRAINED}
    return {parameter.name for parameter in parameters if _part(parameter) not in fresh}


def _part(parameter: Parameter) -> tuple[str, bool]:
    """What was drawn or loaded together. A layer may hold a frozen weight beside its new adapter."""
    return parameter.module, parameter.trainable


def _norms_have_moved(parameters: list[Parameter]) -> bool:
    """Fresh gains are constant, or drawn around one mean. Trained ones differ from norm to norm."""
    gains = [p for p in parameters if p.use.job == "gain" and p.size > 1]
    varied = [p for p in gains if p.std > 0]
    if len(varied) < max(2, len(gains) / 2):
        return False
    low, high = min(varied, key=lambda p: p.mean), max(varied, key=lambda p: p.mean)
    error = math.hypot(low.std / math.sqrt(low.size), high.std / math.sqrt(high.size))
    shifts = [p for p in parameters if p.use.job == "shift"]
    return high.mean - low.mean > _EVIDENCE * error and sum(p.constant for p in shifts) <= len(shifts) / 2
