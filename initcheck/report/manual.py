"""The rules' manuals, for `initcheck explain` and the docs."""

from rich.text import Text

from initcheck.errors import InitcheckError, nearest
from initcheck.report.lines import labelled, paragraph
from initcheck.rules import RULES


def manual_lines(name: str | None) -> list[Text]:
    if name is None:
        return [
            line
            for rule in RULES.values()
            for line in labelled(rule.name, rule.summary, style="bold", indent=0, width=24)
        ]
    rule = RULES.get(name.lower().replace("_", "-"))
    if rule is None:
        raise InitcheckError(f"unknown rule {name!r}.{nearest(name, RULES) or ' `initcheck explain` lists them.'}")
    lines = paragraph(f"{rule.name}: {rule.summary}", "bold")
    for heading, text in rule.sections.items():
        lines += [Text(), Text(heading, "bold"), *paragraph(text, indent=2)]
    return lines


def markdown() -> str:
    parts = [
        "# Rules",
        "Generated from the rules' docstrings by `make docs`. `initcheck explain RULE` prints the same text.\n"
        "Names in brackets are [thresholds](spec.md#thresholds-and-ignores).",
        "| Rule | Finds |\n|---|---|\n"
        + "\n".join(f"| [`{r.name}`](#{r.name}) | {r.summary} |" for r in RULES.values()),
    ]
    for rule in RULES.values():
        parts += [f"## {rule.name}", "\n".join(f"- **{heading}.** {text}" for heading, text in rule.sections.items())]
    return "\n\n".join(parts) + "\n"
