import math
from collections.abc import Iterator

from initcheck.record import Layer, Parameter, Stored, by_call
from initcheck.rules.base import Hit, factor, number, ratio, rule
from initcheck.settings import Thresholds
from initcheck.structure import Structure

_EVIDENCE = 5.5  # standard errors: under 1% false alarms for a model of 10,000 tensors
_ROUNDING = 0.01
_STRAY = 10  # stds
_FEWEST = 8  # values, to tell a random tensor's distribution


@rule(needs=lambda model: model.record.baseline, in_code=True)
def baseline_drift(model: Structure, limits: Thresholds) -> Iterator[Hit]:
    """The start differs from a stored report by more than another seed would explain.

    ## What it checks
    With `--baseline`: each parameter's mean, std and kurtosis, within 5.5 standard errors; each layer's
    size and its gain over the layer before, within what its width allows; and each activation.
    Added and removed parameters warn.

    ## Why it matters
    A refactor can skip a depth scaling or overwrite a special bias, and leave a start that looks sound
    but is not the one that was tuned.

    ## How to fix it
    Restore the initialization or, if the change is meant, store a new report.
    """
    baseline = model.record.baseline
    assert baseline is not None
    before = {stored.name: stored for stored in baseline.parameters}
    for name, parameter in model.parameters.items():
        if (stored := before.get(name)) and (moved := _parameter_moved(parameter, stored)):
            yield Hit(
                "fail", (name,), f"{name} {moved} in the baseline", parameter.std, stored.std, _FIX, kind="parameter"
            )
    yield from _layers_moved(model, baseline.layers)
    added, removed = (
        [n for n in model.parameters if n not in before],
        [n for n in before if n not in model.parameters],
    )
    for kind, names in (("added", added), ("removed", removed)):
        for name in names:
            yield Hit("warn", (name,), f"{name} was {kind} since the baseline", fix=_FIX, kind=kind)


_FIX = "initcheck run SPEC --format json -o BASELINE  # if the change is meant"


def _parameter_moved(now: Parameter, then: Stored) -> str | None:
    count = now.size
    if then.shape not in (None, now.shape):
        return f"has shape {list(now.shape)}, and had {list(then.shape or ())}"
    # A lone value that is not round may be a random draw, such as a one-unit head's bias.
    if count == 1 and not (_is_round(now.mean) and _is_round(then.mean)):
        return None
    std = math.hypot(now.std, then.std) / math.sqrt(2)
    allowed = _student(2 * count - 2) * std * math.sqrt(2 / count) + _ROUNDING * abs(then.mean)
    if abs(now.mean - then.mean) > allowed:
        return f"has mean {number(now.mean)}, and had {number(then.mean)}"
    if count < _FEWEST and now.std and then.std:
        return None
    # The error of a log std, from the kurtosis; no less than a normal distribution's.
    error = math.sqrt((max(now.kurtosis, then.kurtosis, 0) + 2) / (2 * max(count - 1, 1)))
    # Truncated-normal sampling puts a value on its far bound now and then; allow for a few.
    stray = max(now.outlier, then.outlier)
    strays = math.log1p(3 * stray**2 / count) / 2 if stray > _STRAY else 0
    if math.log(factor(ratio(now.std, then.std))) > _student(count - 1) * error + _ROUNDING + strays:
        return f"has std {number(now.std)}, and had {number(then.std)}"
    tails = sorted((now.kurtosis, then.kurtosis))
    if count >= 1024 and tails[0] < -1.05 and tails[1] > -0.45:
        return f"has kurtosis {now.kurtosis:.1f}, and had {then.kurtosis:.1f} (uniform is -1.2, normal 0)"
    return None


def _is_round(value: float) -> bool:
    return math.isclose(value, float(f"{value:.2g}"), rel_tol=1e-6)


def _student(freedom: int) -> float:
    """A t statistic that is at least as rare as `_EVIDENCE` is for a normal one."""
    return math.sqrt(freedom * math.expm1(_EVIDENCE**2 / max(freedom - 0.5, 0.5))) if freedom else 0.0


def _layers_moved(model: Structure, stored: tuple[Stored, ...]) -> Iterator[Hit]:
    """Chance compounds over depth, so each layer is compared with those that feed it."""
    layers, before = model.record.start.layers, by_call(stored)
    moved: list[float | None] = []  # the log of each layer's change in size
    for key, layer in by_call(layers).items():
        then = before.get(key)
        size = math.hypot(then.mean, then.std) if then else 0
        moved.append(math.log(layer.rms / size) if size > 0 and 0 < layer.rms < math.inf else None)
        if (
            then
            and None not in (then.activation, layer.traits.activation)
            and then.activation != layer.traits.activation
        ):
            message = f"{layer.label} is {layer.traits.activation}, and was {then.activation} in the baseline"
            yield Hit("fail", (layer.module or layer.name,), message, fix=_FIX, kind="activation")
        inherited = [moved[parent] for parent in layer.parents]
        if moved[-1] is None or None in inherited or layer.role in ("aside", "dropout"):
            continue
        if model.is_pretrained(len(moved) - 1):  # a few huge values, which depend on the batch, set its size
            continue
        known = [change for change in inherited if change is not None]
        # A bounded layer may pass on none of the change, and a product that of all its inputs.
        least, most = (2 * sum(bound(change, 0) for change in known) for bound in (min, max))
        own = max(least - moved[-1], moved[-1] - most)
        units = min(
            [layer.units, *(layers[parent].units for parent in layer.parents if layers[parent].role != "input")]
        )
        units = math.prod(layer.shape[1:]) if layer.role == "input" else units
        if units >= _FEWEST and own > 0.1 + _EVIDENCE * _scatter(layer) / math.sqrt(units):
            message = f"the output of {layer.label} has RMS {number(layer.rms)}, and had {number(size)} in the baseline"
            yield Hit("fail", (layer.module or layer.name,), message, layer.rms, size, _FIX, kind="layer")


def _scatter(layer: Layer) -> float:
    """How much one unit's mean square varies from seed to seed: most where all samples look alike."""
    return 0.5 + math.sqrt(max(layer.profile.kurtosis, 0) + 2) / 2
