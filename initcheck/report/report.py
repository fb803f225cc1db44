"""The result of a check."""

from collections import Counter
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any, NamedTuple

from initcheck.errors import InitializationError
from initcheck.findings import Finding, verdict
from initcheck.report.words import counted, figure, size, some
from initcheck.settings import Thresholds
from initcheck.structure import Structure
lazy from initcheck.report.data import to_dict
lazy from initcheck.report.html import fragment, page
lazy from initcheck.report.lines import plain
lazy from initcheck.report.text import report_lines


class SeedRun(NamedTuple):
    seed: int
    findings: tuple[Finding, ...]


@dataclass(frozen=True, repr=False)
class Report:
    """Prints as the terminal report, and shows itself in a notebook."""

    spec: str | None = None
    findings: tuple[Finding, ...] = ()
    skipped: dict[str, str] = field(default_factory=dict)
    error: str | None = None
    structure: Structure | None = None
    thresholds: Thresholds = field(default_factory=Thresholds)
    seeds: tuple[SeedRun, ...] = ()

    @property
    def verdict(self) -> str:
        """pass, warn, fail or error."""
        return "error" if self.error is not None else verdict(self.findings)

    def to_dict(self) -> dict[str, Any]:
        return to_dict(self)

    def to_html(self) -> str:
        return page([(self.title, self)])

    def raise_on_failure(self, *, strict: bool = False) -> None:
        """Raises `InitializationError`, an `AssertionError`, with the report as its message."""
        if self.exit_code(strict=strict):
            raise InitializationError(f"\n{self}")

    def exit_code(self, *, strict: bool = False) -> int:
        return {"pass": 0, "warn": int(strict), "fail": 1, "error": 2}[self.verdict]

    def __repr__(self) -> str:
        return plain(report_lines(self))

    def _repr_html_(self) -> str | None:
        """Without matplotlib a notebook shows the text report."""
        if find_spec("matplotlib") is None:
            return None
        return fragment([(self.title, self)])

    @property
    def title(self) -> str:
        return self.spec or "model"

    @property
    def causes(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity != "note" and not finding.caused_by]

    @property
    def notes(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "note"]

    def symptoms(self, cause: Finding) -> list[Finding]:
        first = next(finding for finding in self.causes if finding.rule == cause.rule)
        return [finding for finding in self.findings if finding.caused_by == cause.rule and cause is first]

    def blamed(self) -> dict[int, str]:
        """The positions of the layers that a cause names, with its severity."""
        named = {place: cause.severity for cause in reversed(self.causes) for place in cause.where}
        layers = self.structure.record.start.layers if self.structure else ()
        return {
            position: named[place]
            for position, layer in enumerate(layers)
            for place in (layer.name, *layer.parameters)
            if place in named
        }

    def frequencies(self) -> list[tuple[str, str, list[int]]]:
        """With several seeds: each rule, its severity, and the seeds on which it occurs."""
        found: dict[tuple[str, str], list[int]] = {}
        for seed, findings in self.seeds:
            for key in dict.fromkeys((f.rule, f.severity) for f in findings if f.severity != "note"):
                found.setdefault(key, []).append(seed)
        return [(*key, seeds) for key, seeds in sorted(found.items(), key=lambda item: (item[0][1], -len(item[1])))]

    def facts(self) -> list[str]:
        """What was checked, a phrase a line."""
        if self.structure is None:
            return []
        record = self.structure.record
        parameters, loss = record.parameters.values(), record.loss
        total, trainable = sum(p.size for p in parameters), sum(p.size for p in parameters if p.trainable)
        ranks = f" on {record.ranks.size} ranks" if record.ranks else ""
        lines = [
            f"{size(total)} parameters; "
            f"{self.structure.judged:,} of {counted(len(record.start.layers), 'layer')} judged",
            f"{'real' if record.real_batch else 'drawn'} batch of {record.batch}, "
            f"seed {record.seed}, {record.device}{ranks}",
        ]
        if loaded := sum(p.size for p in parameters if p.pretrained):
            fresh = list(dict.fromkeys(p.module for p in parameters if not p.pretrained))
            lines.append(f"loaded: {size(loaded)}; newly drawn: {size(total - loaded)} {some(fresh)}".rstrip())
        if loaded or trainable < total:
            names = [] if trainable == total else list(dict.fromkeys(p.module for p in parameters if p.trainable))
            lines.append(f"trainable: {'all' if trainable == total else size(trainable)} {some(names)}".rstrip())
        if loss.value is not None:
            chance = "" if loss.expected is None else f", chance {figure(loss.expected)}"
            drawn = " on drawn targets" if record.real_batch and loss.drawn and loss.kind != "custom" else ""
            lines.append(f"loss {figure(loss.value)}{drawn}{chance}")
        if record.steps:
            lines.append(
                f"{counted(len(record.steps), 'step')}: "
                f"loss {figure(record.steps[0].loss)} to {figure(record.steps[-1].loss)}"
            )
        return lines

    def tally(self) -> str:
        symptoms = sum(bool(finding.caused_by) for finding in self.findings)
        counts = Counter(finding.severity for finding in self.causes)
        ignored = sum(bool(finding.ignored) for finding in self.notes)
        parts = [
            counted(count, noun)
            for count, noun in (
                (counts["fail"], "failure"),
                (counts["warn"], "warning"),
                (symptoms, "symptom"),
                (len(self.notes) - ignored, "note"),
                (ignored, "ignored finding"),
            )
            if count
        ]
        return ", ".join(
            [*(parts or ["no findings"]), *([f"{counted(len(self.skipped), 'rule')} skipped"] if self.skipped else [])]
        )
