"""What a rule is, and what it yields."""

import inspect
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from initcheck.settings import Thresholds
from initcheck.structure import Structure

Severity = Literal["note", "warn", "fail"]
RANK = {"note": 0, "warn": 1, "fail": 2}


class Hit(NamedTuple):
    """One place where a rule applies. A rule yields the most to blame first; hits of one kind become one finding."""

    severity: Severity
    where: tuple[str, ...]
    message: str
    value: float | None = None
    limit: float | None = None
    fix: str | Callable[[], str] = ""  # a function when it is costly: only one hit's is shown
    at: int = 0  # position of the layer where it shows
    kind: str = ""
    mild: bool = False  # too slight to explain a failure
    aside: bool = False  # off every route to the loss, so it explains nothing
    causes: tuple[str, ...] | None = None  # the only rules that can explain it; None for all that say they do
    shrinks: bool = False  # something is too small, which explains no rule in `OF_LARGE_VALUES`


class Skipped(Exception):
    """The rule could not be applied; the message says why."""


Check = Callable[[Structure, Thresholds], Iterable[Hit]]


@dataclass(frozen=True)
class Rule:
    name: str
    check: Check
    explains: frozenset[str]
    # Seen in the loss or its gradients, so the cause may lie anywhere and not only upstream.
    anywhere: bool
    # What only an option or some kinds of model give. Without it the rule is no part of the check.
    needs: Callable[[Structure], object] | None
    in_code: bool  # no choice of weights mends it, so `fix` cannot

    def applies(self, model: Structure) -> bool:
        return self.needs is None or bool(self.needs(model))

    @property
    def manual(self) -> str:
        return inspect.getdoc(self.check) or ""

    @property
    def summary(self) -> str:
        return self.manual.partition("\n")[0]

    @property
    def sections(self) -> dict[str, str]:
        parts = (part.partition("\n") for part in self.manual.split("\n## ")[1:])
        return {heading: " ".join(text.split()) for heading, _, text in parts}

    @property
    def why(self) -> str:
        return self.sections["Why it matters"]


def rule(
    *,
    explains: Iterable[str] = (),
    anywhere: bool = False,
    needs: Callable[[Structure], object] | None = None,
    in_code: bool = False,
) -> Callable[[Check], Rule]:
    return lambda check: Rule(check.__name__.replace("_", "-"), check, frozenset(explains), anywhere, needs, in_code)


# What follows from weights of the wrong size or form.
SYMPTOMS = frozenset(
    {
        "activation-jump", "activation-drift", "activation-mean", "dead-relu", "saturation", "attention-saturated",
        "signal-lost", "token-collapse", "dtype-range", "non-finite", "initial-loss", "zero-gradient",
        "gradient-flow", "gradient-band", "unstable-steps",
    }
)  # fmt: skip
OF_LARGE_VALUES = frozenset({"initial-loss", "saturation", "attention-saturated"})


def number(value: float) -> str:
    return f"{value:,.0f}" if 100 <= abs(value) < 1e5 else f"{value:.3g}" if 1 <= abs(value) < 100 else f"{value:.2g}"


def ratio(top: float, bottom: float) -> float:
    return top / bottom if bottom else math.inf if top else math.nan


def factor(change: float) -> float:
    """How far a ratio is from 1, either way."""
    return change if change >= 1 else ratio(1, change)


def times(change: float, up: str, down: str) -> str:
    return (
        "vanishes"
        if change == 0
        else up
        if change == math.inf
        else f"{up if change >= 1 else down} {number(factor(change))}x"
    )


def needs_forward(model: Structure) -> None:
    if not model.paths:
        raise Skipped("no layer lies between the input and the loss")


def needs_whole_pass(model: Structure) -> None:
    if model.seen.cut_short:
        raise Skipped(f"the forward pass raised after {model.layers[-1].label}")


def needs_gradients(model: Structure) -> None:
    needs_whole_pass(model)
    if not model.seen.went_back:
        raise Skipped("the loss has no gradient")
    if not math.isfinite(sum(model.seen.grad_norms.values())):
        raise Skipped("the gradients are not finite")
