"""`initcheck compare`."""

import re
from dataclasses import replace

from rich.text import Text

from initcheck.commands import output
from initcheck.commands.run import Checks, Display, check_source
from initcheck.commands.session import Session
from initcheck.errors import InitcheckError
from initcheck.report import data
from initcheck.report.comparison import Runs, comparison_lines
from initcheck.report.lines import paragraph, plain
from initcheck.spec import yaml_text
lazy from initcheck.report.html import page


def compare_schemes(target: str, schemes: str, steps: int, session: Session, display: Display) -> int:
    display.check(session.files(target))
    source = session.load(target)
    labels = [label.strip() for label in re.findall(r"\s*\{[^}]*\}|[^,]+", schemes) if label.strip()]
    if not labels:
        raise InitcheckError("--init names no scheme")
    variants = []
    for label in labels:
        try:
            changes = {} if label == "spec" else {"init": yaml_text.parse(label)[0]}
            variants.append(replace(source, nodes=None).changed(changes))
        except InitcheckError as error:
            raise InitcheckError(f"--init: {str(error).partition(': ')[2] or error}") from error
    runs = []
    for label, variant in zip(labels, variants, strict=True):
        try:
            runs.append((label, check_source(replace(variant, nodes=source.nodes), session, Checks(steps))))
        except (Exception, SystemExit) as error:
            runs.append((label, session.failure(target, error)))
    lines = [*paragraph(target, "bold"), Text(), *comparison_lines(runs)]
    as_json = "".join(data.to_line({"init": label} | report.to_dict()) for label, report in runs)
    present_runs(runs, lines, as_json, display)
    return max(report.exit_code() for _, report in runs)


def present_runs(runs: Runs, lines: list[Text], as_json: str, display: Display) -> None:
    if display.kind == "html":
        text = page(runs, overlay=True)
    else:
        text = as_json if display.kind == "json" else plain(lines) + "\n"
    if display.file:
        output.write(display.file, text)
    if display.file or display.kind == "text":
        output.show(lines, display.colour)
    else:
        output.emit(text)
