"""The terminal report: what was checked, the layers, the findings, and the verdict last."""

import shlex
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence

from rich.text import Text

from initcheck.findings import Finding
from initcheck.report.lines import STYLES, WIDTH, error_lines, inert, labelled, paragraph
from initcheck.report.report import Report
from initcheck.report.table import layer_table
from initcheck.report.words import counted, figure, printable, some
from initcheck.rules import RULES


def report_lines(
    report: Report, *, verbose: bool = False, quiet: bool = False, flags: Sequence[str] = ()
) -> list[Text]:
    if report.error is not None:
        return error_lines(f"{report.title}: {report.error}")
    lines = paragraph(report.title, "bold")
    if not quiet:
        lines += [line for fact in report.facts() for line in paragraph(fact, "dim", 2)]
        if report.structure and report.structure.layers:
            lines += [Text(), *layer_table(report, verbose=verbose)]
        asides = [line for note in report.notes for line in _note(note)]
        asides += [
            line
            for rule, why in report.skipped.items()
            for line in labelled("skipped", f"{rule}: {why}", indent=0, width=8)
        ]
        lines += [Text(), *asides] if asides else []
    for cause in report.causes:
        lines += [Text(), *finding_lines(cause, report.symptoms(cause), verbose=verbose)]
    if report.seeds:
        lines += [Text(), *_seeds(report)]
    lines += [*([] if quiet and not report.causes else [Text()]), *verdict_line(report.verdict, report.tally())]
    if report.causes:
        lines.append(Text(f"      more:   initcheck explain {report.causes[0].rule}", "dim"))
        if report.spec and not all(RULES[cause.rule].in_code for cause in report.causes):
            seed = ["--seed", str(report.structure.record.seed)] if report.seeds and report.structure else []
            lines += _command("repair:", ["initcheck", "fix", report.spec, *flags, *seed, "-o", "fixed.yaml"])
    return lines


def verdict_line(verdict: str, text: str) -> list[Text]:
    return labelled(verdict.upper(), text, style=STYLES[verdict], indent=0, width=6)


def finding_lines(finding: Finding, symptoms: Sequence[Finding] = (), *, verbose: bool = False) -> list[Text]:
    lines = verdict_line(finding.severity, f"{finding.rule}: {finding.message}")
    lines[0].stylize("bold", 6, 6 + len(finding.rule))
    if finding.where:
        lines += _detail("at", some(finding.where, len(finding.where) if verbose else 4))
    if finding.value is not None and finding.limit:
        lines += _detail("value", f"{figure(finding.value)} (limit {finding.limit:.3g})")
    lines += _detail("why", RULES[finding.rule].why)
    for number, symptom in enumerate(symptoms if verbose else symptoms[:3]):
        lines += _detail("" if number else "hence", f"{symptom.rule}: {symptom.message}")
    if len(symptoms) > 3 and not verbose:
        lines += _detail("", f"and {', '.join(dict.fromkeys(symptom.rule for symptom in symptoms[3:]))}")
    for number, fix in enumerate(_code_lines(finding.fix)):
        lines += _detail("" if number else "fix", fix, "green")
    return lines


def summary_lines(reports: Sequence[Report]) -> list[Text]:
    counts = Counter(report.verdict for report in reports)
    present = [verdict for verdict in ("error", "fail", "warn", "pass") if counts[verdict]]
    return verdict_line(
        present[0], f"{counted(len(reports), 'spec')}: {', '.join(f'{counts[v]} {v}' for v in present)}"
    )


def _code_lines(fix: str) -> Iterator[str]:
    """Comments and loop bodies on lines of their own, so that wrapped code can still be pasted."""
    for line in fix.splitlines():
        code, _, comment = line.partition("  # ")
        head, colon, body = code.partition(": ") if code.startswith("for ") else (code, "", "")
        yield from (f"{head}:", f"    {body}") if colon else (code,)
        yield from (f"# {part}" for part in textwrap.wrap(comment, WIDTH - 15))


def _command(label: str, words: Sequence[str]) -> list[Text]:
    """Continued with backslashes, so that it fits and can still be pasted."""
    rows = [f"      {label}"]
    for word in map(shlex.quote, map(printable, words)):
        if len(rows[-1]) + len(word) + 3 > WIDTH:
            rows[-1:] = [f"{rows[-1]} \\", " " * 7]
        rows[-1] += f" {inert(word)}" if rows[-1].isspace() else f" {word}"
    return [Text(row, "dim") for row in rows]


def _detail(label: str, text: str, body: str = "") -> list[Text]:
    return labelled(label, text, indent=6, body=body)


def _note(note: Finding) -> list[Text]:
    reason = f" Reason: {note.ignored}" if note.ignored else ""
    label = "ignored" if note.ignored else "note"
    return labelled(label, f"{note.rule}: {note.message}.{reason}", indent=0, width=8)


def _seeds(report: Report) -> list[Text]:
    count = len(report.seeds)
    lines = paragraph(f"Over {counted(count, 'seed')}; the worst is shown above:", "bold")
    for rule, severity, seeds in report.frequencies():
        which = "" if len(seeds) == count else f" (seed {', '.join(map(str, seeds[:8]))}{', ...' * (len(seeds) > 8)})"
        lines += labelled(severity, f"{rule}: {len(seeds)} of {count}{which}", style=STYLES[severity])
    return lines if report.frequencies() else lines + paragraph("no finding on any", indent=2)
