"""The HTML report: one file with no script and nothing to fetch."""

import html
from collections.abc import Iterator
from importlib.resources import files

import numpy as np

from initcheck.findings import Finding
from initcheck.report.charts import charts
from initcheck.report.comparison import Runs
from initcheck.report.report import Report
from initcheck.report.words import figure, printable, some
from initcheck.rules import RULES
from initcheck.structure import Structure

_BINS = 24
_BLOCK = 100  # rows that the browser lays out at a time
_COLUMNS = (
    "layer",
    "kind",
    "mean",
    "std",
    "skew",
    "kurt.",
    "zeros",
    "sat.",
    "activations",
    "grad",
    "gradients",
    "w.grad",
)


def page(runs: Runs, *, overlay: bool = False) -> str:
    """With `overlay`, the runs are starts of one model and share their charts."""
    title = _text(", ".join(dict.fromkeys(report.title for _, report in runs)))
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>initcheck: {title}</title></head><body>{fragment(runs, overlay=overlay)}</body></html>\n"
    )


def fragment(runs: Runs, *, overlay: bool = False) -> str:
    style = files(__package__).joinpath("report.css").read_text(encoding="utf-8")
    parts = [f'<div class="initcheck"><style>{style}</style>']
    for group in [runs] if overlay else [[run] for run in runs]:
        for label, report in group:
            parts += _summary(label, report)
        parts += [f"<figure>{chart}</figure>" for chart in charts(group)]
        for label, report in group:
            if report.structure:
                heading = f"Layers: {_text(label)}" if overlay else "Layers"
                parts += [f"<details{'' if overlay else ' open'}><summary class='layers'>{heading}</summary>"]
                parts += [*_table(report, report.structure), "</details>"]
    return "\n".join([*parts, "</div>"])


def _text(value: str) -> str:
    return html.escape(printable(value))


def _badge(severity: str) -> str:
    return f'<span class="badge {severity}">{severity.upper()}</span>'


def _summary(label: str, report: Report) -> Iterator[str]:
    yield f"<h1>{_badge(report.verdict)} {_text(label)}</h1>"
    yield f'<p class="facts">{_text(report.error or "; ".join([report.tally(), *report.facts()]))}</p>'
    for cause in report.causes:
        yield from _cause(cause, report.symptoms(cause))
    asides = [
        f"{rule} ({severity}) on {len(seeds)} of {len(report.seeds)} seeds"
        for rule, severity, seeds in report.frequencies()
    ]
    asides += [
        f"{'ignored' if note.ignored else 'note'} {note.rule}: {note.message}"
        + (f". Reason: {note.ignored}" if note.ignored else "")
        for note in report.notes
    ]
    asides += [f"skipped {rule}: {why}" for rule, why in report.skipped.items()]
    if asides:
        yield f'<ul class="facts">{"".join(f"<li>{_text(aside)}</li>" for aside in asides)}</ul>'


def _cause(cause: Finding, symptoms: list[Finding]) -> Iterator[str]:
    yield f'<section class="{cause.severity}"><h2>{cause.rule}</h2><p>{_text(cause.message)}</p><dl>'
    if cause.where:
        yield f"<dt>at</dt><dd><code>{_text(some(cause.where, 12))}</code></dd>"
    if cause.value is not None and cause.limit:
        yield f"<dt>value</dt><dd>{figure(cause.value)} (limit {cause.limit:.3g})</dd>"
    yield f"<dt>why</dt><dd>{_text(RULES[cause.rule].why)}</dd>"
    if symptoms:
        yield f"<dt>hence</dt><dd>{'<br>'.join(f'<b>{s.rule}</b>: {_text(s.message)}' for s in symptoms)}</dd>"
    yield f"<dt>fix</dt><dd><code>{'<br>'.join(map(_text, cause.fix.splitlines()))}</code></dd></dl></section>"


def _table(report: Report, model: Structure) -> Iterator[str]:
    blamed = report.blamed()
    header = "".join(f"<th>{column}</th>" for column in _COLUMNS)
    layers = model.record.start.layers
    for first in range(0, len(layers), _BLOCK):
        yield f'<div class="block"><table><tr>{header}</tr>'
        for position, layer in enumerate(layers[first : first + _BLOCK], first):
            profile = layer.profile
            cells = (
                _text(layer.name),
                _text(layer.kind),
                *map(figure, (layer.mean, layer.std, profile.skew, profile.kurtosis)),
                f"{profile.zeros:.0%}",
                f"{profile.saturated:.0%}",
                _histogram(profile.values),
                figure(layer.grad_norm),
                _histogram(layer.grad_values),
                figure(model.weight_gradient(layer)),
            )
            yield f'<tr class="{blamed.get(position, "")}">{"".join(f"<td>{cell}</td>" for cell in cells)}</tr>'
        yield "</table></div>"


def _histogram(values: np.ndarray | None) -> str:
    """Centred on zero and scaled to its own range. Heights are square roots, so that tails stay visible."""
    if values is None or not (values := values[np.isfinite(values)]).size:
        return "-"
    peak = float(np.abs(values).max())
    bins = ((values / (peak or 1) + 1) * _BINS / 2).astype(int).clip(0, _BINS - 1)
    heights = np.sqrt(np.bincount(bins, minlength=_BINS))
    outline = "".join(f"V{20 - height}h4" for height in np.ceil(20 * heights / heights.max()).astype(int).tolist())
    return (
        f'<svg viewBox="0 0 96 20"><title>-{figure(peak)} to {figure(peak)}</title><path d="M0 20{outline}V20"/></svg>'
    )
