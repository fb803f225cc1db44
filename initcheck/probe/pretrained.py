"""Telling trained weights from a fresh draw, where nobody saw them being loaded."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from statistics import median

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
    learning = [p for p in parameters if p.grad_norm is not None]
    fixed = [p for p in parameters if p.grad_norm is None]
    in_all = _show_training(parameters, unevenness)
    # New adapters may outnumber the matrices that they adapt.
    if not (in_all or _show_training([p for p in fixed if p.use.job == "matrix"], unevenness)):
        return set()
    apart = _apart_from(fixed, learning)
    if not in_all:
        parameters = [p for p in parameters if p.name not in apart]
    uneven_roles = {role_of(name) for name, value in unevenness.items() if value >= _FRESH}
    # Blocks of a trained model may have even rows.
    even = {name for name in unevenness if "#" not in role_of(name) and role_of(name) not in uneven_roles}
    if not _show_training(learning, unevenness):
        even |= _in_even_roles(apart, unevenness)
    fresh = set()
    for parameter in parameters:
        matrix = parameter.use.job in ("matrix", "recurrent")
        untouched = parameter.constant and parameter.size > 1 and parameter.use.job != "unused"
        if untouched or (matrix and (parameter.kurtosis < _UNIFORM or parameter.name in even)):
            fresh.add(_part(parameter))
    fresh -= {_part(p) for p in parameters if unevenness.get(p.name, 0) > 2 * _TRAINED}
    return {parameter.name for parameter in parameters if _part(parameter) not in fresh}


def _apart_from(fixed: list[Parameter], learning: list[Parameter]) -> set[str]:
    """A frozen part speaks only for its own blocks and roles. Numbers alone name no role."""
    known = {_block(p.name) for p in fixed} | {role_of(p.name) for p in fixed if re.search("[a-zA-Z]", p.module)}
    return {p.name for p in learning if known.isdisjoint((role_of(p.name), _block(p.name)))}


def _in_even_roles(among: set[str], unevenness: Mapping[str, float]) -> set[str]:
    roles = defaultdict(list)
    for name in among & unevenness.keys():
        roles[role_of(name)].append(name)
    return {name for names in roles.values() if median(unevenness[n] for n in names) < _FRESH for name in names}


def _show_training(parameters: list[Parameter], unevenness: Mapping[str, float]) -> bool:
    judged = [unevenness[p.name] for p in parameters if p.name in unevenness and p.size >= 4096]
    return sum(value > _TRAINED for value in judged) > len(judged) / 2 or _norms_have_moved(parameters)


def _block(name: str) -> str:
    """A name up to its first number."""
    return re.sub(r"(\d)\..*", r"\1", name)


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
