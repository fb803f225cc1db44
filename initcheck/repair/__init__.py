"""From findings to a recipe that the probe has checked.

Candidates are tried from the least change to the most: only the tensors that a finding blames; the
conventional scheme for every weight; schemes for very deep stacks; and the conventional one, calibrated on the batch.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from initcheck import progress
from initcheck.examine import Case, examine
from initcheck.probe.anatomy import unwrapped
from initcheck.probe.calibrate import calibrate
from initcheck.repair import conventional, deep, targeted
from initcheck.repair.learned import learned
from initcheck.repair.recipe import Choices, Recipe, as_rules
from initcheck.report.report import Report
from initcheck.schemes import draws
from initcheck.schemes.apply import fill_all, make_plan
from initcheck.spec.schema import InitRule


class _Trial(NamedTuple):
    method: str
    choices: Choices
    report: Report


def repair(case: Case) -> Recipe:
    """Leaves the model with the best candidate, or as it was if none is better."""
    before = examine(case)
    best = _Trial("", {}, before)
    bench = _Workbench(case, before)
    try:
        for trial in _trials(bench, before) if before.causes and not _has_bad_data(before) else ():
            if _score(trial.report) < _score(best.report):
                best = trial
    except BaseException:
        bench.apply({})
        raise
    bench.apply(best.choices)
    rules = as_rules(best.choices, bench.names)
    kept = tuple(name for name in bench.names if name in bench.spared)
    return Recipe(rules, before, best.report, best.method, best.choices, case.task.seed, bench.plan(rules), kept)


def _trials(bench: _Workbench, before: Report) -> Iterator[_Trial]:
    choices, report = targeted.choices(before), before
    if choices and not conventional.is_called_for(before, choices):
        yield (trial := bench.attempt("Redrew only what was at fault", choices))
        report = trial.report
        if (more := choices | targeted.choices(report)) != choices:  # a NaN or a zero may have hidden another fault
            yield (trial := bench.attempt(trial.method, choices := more))
            report = trial.report
    fell_short = report is not before and conventional.fails_as_a_whole(report)
    if not (fell_short or conventional.is_called_for(report, choices)):
        return
    choices = conventional.choices(report, choices)
    yield (trial := bench.attempt("Each weight gets the scheme for what follows it", choices))
    model = trial.report.structure
    assert model is not None
    if special := deep.choices(trial.report):
        yield (deeper := bench.attempt("The stack is too deep for the usual schemes", choices | special))
        if deeper.report.verdict != "fail":
            return
        bench.apply(trial.choices)
    if trial.report.causes and (sizes := conventional.target_sizes(model, trial.choices)):
        factors = calibrate(bench.case.model, bench.case.task.redrawn(model.record.redrawn), sizes)
        yield bench.attempt(
            "Each weight gets the scheme for what follows it, calibrated on the batch",
            conventional.scaled(choices, factors),
        )


def _has_bad_data(report: Report) -> bool:
    """No weights mend a NaN in the batch, and it hides the signs of training."""
    layers = report.structure.layers if report.structure else ()
    broken = any(layer.role == "input" and not layer.finite for layer in layers)
    return broken and any(finding.rule == "non-finite" for finding in report.findings)


def _score(report: Report) -> tuple[int, int, bool, int]:
    """Lower is better. A start that will learn slowly ranks below one with a mere warning."""
    failures, warnings = (sum(f.severity == severity for f in report.findings) for severity in ("fail", "warn"))
    return failures, bool(warnings), deep.learns_slowly(report), warnings


class _Workbench:
    """The model under repair. It keeps each tensor's first values, so that every candidate starts from them."""

    def __init__(self, case: Case, before: Report) -> None:
        self.case, self.model = case, unwrapped(case.model)
        self.tensors = dict(self.model.named_buffers()) | dict(self.model.named_parameters())
        self.names = [name for name, _ in self.model.named_parameters(remove_duplicate=False)]
        self.spared: set[str] = set()
        self._learned = learned(before.structure, self.tensors) if before.structure and before.causes else frozenset()
        self._originals: dict[str, torch.Tensor] = {}
        self._applied: dict = {}

    def plan(self, rules: list[dict]) -> dict:
        return make_plan(self.model, [InitRule.model_validate(rule) for rule in rules]) if rules else {}

    def attempt(self, method: str, choices: Choices) -> _Trial:
        progress.update("trying a repair")
        self.spared |= choices.keys() & self._learned
        choices = {name: rule for name, rule in choices.items() if name not in self._learned}
        self.apply(choices)
        return _Trial(method, choices, examine(self.case))

    def apply(self, choices: Choices) -> None:
        plan = self.plan(as_rules(choices, []))
        written = {*plan, *(options["lengths"] for _, options in plan.values() if "lengths" in options)}
        for name in self._originals.keys() - written:
            draws.write(self.tensors[name], self._originals.pop(name))
        for name in written - self._originals.keys():
            self._originals[name] = self.tensors[name].detach().to("cpu", copy=True)
        changed = {
            name: entry for name, entry in plan.items() if self._applied.get(name) != entry or "weight" in entry[1]
        }
        self._applied = {}
        fill_all(self.tensors, changed, self.case.task.seed)
        self._applied = plan
