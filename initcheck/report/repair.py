"""What `fix` and `suggest SPEC` print."""

from typing import Any

from rich.text import Text

from initcheck.report.comparison import comparison_lines
from initcheck.report.lines import labelled, paragraph, table
from initcheck.report.text import finding_lines, verdict_line
from initcheck.report.words import counted, figure, some
from initcheck.spec import yaml_text
lazy from initcheck.repair.recipe import Recipe

_RULES_SHOWN = 12


def recipe_lines(recipe: Recipe, written: list[str]) -> list[Text]:
    before, after = recipe.before, recipe.after
    lines = [
        *paragraph(before.title, "bold"),
        Text(),
        *comparison_lines([("before", before), ("after", after)], curves=False),
    ]
    if recipe.rules:
        lines += [Text(), *paragraph(f"{recipe.method}:", "bold"), *_rule_lines(recipe.rules)]
    elif before.causes and not recipe.kept:
        lines += [Text(), *paragraph("None of the repairs improves on this start, so nothing was changed.")]
    if after.causes:
        remains = (
            "What remains" if recipe.kept else "What remains needs a change to the architecture, the data or the code"
        )
        lines += [*_kept_lines(recipe), Text(), *paragraph(f"{remains}:", "bold")]
        lines += [line for cause in after.causes for line in finding_lines(cause, after.symptoms(cause))]
    outcome = after.tally() if before.causes else "nothing to repair"
    return [
        *lines,
        Text(),
        *verdict_line(after.verdict, "; ".join([outcome, *([f"wrote {' and '.join(written)}"] if written else [])])),
    ]


def group_lines(recipe: Recipe, groups: list[dict[str, Any]]) -> list[Text]:
    rows = [
        (
            group["name"],
            str(len(group["parameters"])),
            group["reason"],
            figure(group["std_now"]),
            f"{group['init']['scheme']} {figure(group['std']) if group['std'] else ''}",
            "change" if group["change"] else "keep",
        )
        for group in groups
    ]
    lines = [*paragraph(recipe.before.title, "bold"), Text()]
    lines += table(("weights", "n", "place", "std now", "should have", ""), rows, (23, 3, 19, 7, 17, 6))
    lines += _kept_lines(recipe)
    if not recipe.rules:
        return [
            *lines,
            Text(),
            *paragraph(
                "Nothing needs to change."
                if not recipe.before.causes
                else "No scheme clears the findings: see `initcheck run`."
            ),
        ]
    causes = some(list(dict.fromkeys(cause.rule for cause in recipe.before.causes)))
    return [*lines, Text(), *paragraph(f"For {causes}, `initcheck fix` would add:", "bold"), *_rule_lines(recipe.rules)]


def _kept_lines(recipe: Recipe) -> list[Text]:
    advice = "To start over, build the model anew and fix that."
    text = f"Kept, for signs of training: {some(list(recipe.kept))}. {advice}"
    return [Text(), *paragraph(text)] if recipe.kept else []


def _rule_lines(rules: list[dict[str, Any]]) -> list[Text]:
    lines = []
    for rule in rules[:_RULES_SHOWN]:
        options = ", ".join(
            f"{key} {yaml_text.inline(value)}" for key, value in rule.items() if key not in ("match", "scheme")
        )
        match = [rule["match"]] if isinstance(rule["match"], str) else rule["match"]
        lines += labelled(rule["scheme"], some(match) + (f"; {options}" if options else ""), style="green", width=18)
    more = len(rules) - _RULES_SHOWN
    return lines + (paragraph(f"and {counted(more, 'more rule')}", "dim", 2) if more > 0 else [])
