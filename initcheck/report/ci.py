"""Formats for CI systems: JUnit XML and GitHub annotations."""

from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

from initcheck.findings import Finding
from initcheck.report.lines import plain
from initcheck.report.report import Report
from initcheck.report.text import finding_lines
from initcheck.report.words import printable, some
from initcheck.rules import RULES

_LEVELS = {"fail": "error", "warn": "warning", "note": "notice"}


def junit(reports: Sequence[Report], *, strict: bool) -> str:
    """A suite a spec, and a case a rule."""
    root = ElementTree.Element("testsuites", name="initcheck")
    for report in reports:
        name = printable(report.title)
        suite = ElementTree.SubElement(root, "testsuite", name=name)
        if report.error is not None:
            case = ElementTree.SubElement(suite, "testcase", classname=name, name="check")
            ElementTree.SubElement(case, "error", message=printable(report.error))
        for rule in () if report.structure is None else RULES.values():
            if not rule.applies(report.structure):  # type: ignore[arg-type]
                continue
            case = ElementTree.SubElement(suite, "testcase", classname=name, name=rule.name)
            found = [finding for finding in report.findings if finding.rule == rule.name]
            text = "\n".join(plain(finding_lines(finding, verbose=True)) for finding in found)
            if failing := [f for f in found if f.severity == "fail" or (strict and f.severity == "warn")]:
                ElementTree.SubElement(case, "failure", message=printable(failing[0].message)).text = text
            elif found:
                ElementTree.SubElement(case, "system-out").text = text
            elif rule.name in report.skipped:
                ElementTree.SubElement(case, "skipped", message=report.skipped[rule.name])
    for element in (root, *root):
        for total, tag in (("tests", "testcase"), ("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
            element.set(total, str(len(element.findall(f".//{tag}"))))
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="us-ascii", xml_declaration=True).decode() + "\n"


def github(report: Report, *, strict: bool) -> str:
    """An annotation a cause, on the line that made the layer where that is known."""
    spec = {"file": report.title} if Path(report.title).is_file() else {}
    if report.error is not None:
        line = report.error.partition(":")[0].removeprefix("line ")
        place = spec | ({"line": line} if line.isdigit() else {})
        return _command("error", place | {"title": "initcheck"}, [f"{report.title}: {report.error}"])
    commands = []
    for cause in report.causes:
        lines = [cause.message, f"at: {some(cause.where)} in {report.title}"]
        lines += [f"hence {symptom.rule}: {symptom.message}" for symptom in report.symptoms(cause)]
        place = (_origin(report, cause) or spec) | {"title": f"initcheck {cause.rule}"}
        commands.append(
            _command("error" if strict else _LEVELS[cause.severity], place, [*lines, *f"fix: {cause.fix}".splitlines()])
        )
    return "".join(commands)


def _origin(report: Report, finding: Finding) -> dict[str, str] | None:
    origins = report.structure.record.build.origins if report.structure else {}
    name = finding.where[0] if finding.where else ""
    inside = [module for module in origins if module.startswith(f"{name}.")]
    while name and name not in origins:
        name = inside.pop(0) if inside else name.rpartition(".")[0]
    if name not in origins:
        return None
    file, line = Path(origins[name][0]).resolve(), origins[name][1]
    relative = file.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file
    return {"file": relative.as_posix(), "line": str(line)}


def _command(level: str, properties: dict[str, str], lines: list[str]) -> str:
    def escaped(text: str) -> str:
        return printable(text).replace("%", "%25")

    pairs = ",".join(
        f"{key}={escaped(value).replace(':', '%3A').replace(',', '%2C')}" for key, value in properties.items()
    )
    return f"::{level} {pairs}::{'%0A'.join(map(escaped, lines))}\n"
