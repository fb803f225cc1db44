"""The per-layer table of the terminal report."""

import math
from collections.abc import Callable, Sequence

from rich.text import Text

from initcheck.record import Layer
from initcheck.report.lines import STYLES, fitted, table
from initcheck.report.report import Report
from initcheck.report.words import figure
from initcheck.structure import Structure

_ROWS = 20
_BAR = 8


def layer_table(report: Report, *, verbose: bool) -> list[Text]:
    model = report.structure
    assert model is not None
    layers = model.record.start.layers
    marks = report.blamed()
    shown = range(len(layers)) if verbose or len(layers) <= _ROWS + 6 else _chosen(model, marks)
    signal_bar, signal_range = _bars([layers[position].std for position in shown])
    gradient_bar, gradient_range = _bars([layers[position].grad_norm for position in shown])
    lines = [
        Text(f"  {'layer':<22}{'mean':>8}{'std':>8} {'':{_BAR}}{'off':>5}{'grad':>8} {'':{_BAR}}{'w.grad':>8}", "bold")
    ]
    for position in shown:
        layer, mark = layers[position], marks.get(position)
        off = max(layer.profile.zeros, layer.profile.saturated) if layer.role == "activation" else None
        lines.append(
            Text.assemble(
                ("! " if mark else "  ", STYLES.get(mark or "", "")),
                (fitted(_label(layer), 21), STYLES.get(mark or "", "")),
                f" {figure(layer.mean):>8}{figure(layer.std):>8} ",
                (signal_bar(layer.std), "cyan"),
                f"{'' if off is None else f'{off:.0%}':>5}{figure(layer.grad_norm):>8} ",
                (gradient_bar(layer.grad_norm), "magenta"),
                f"{'' if (norm := model.weight_gradient(layer)) is None else figure(norm):>8}",
            )
        )
    lines.append(Text(f"  bars, log scale: std {signal_range}, grad {gradient_range}; off: zero or saturated", "dim"))
    if len(shown) < len(layers):
        lines.append(Text(f"  {len(shown)} of {len(layers):,} layers shown; --verbose shows all", "dim"))
    return [*lines, Text(), *_shapes(layers)] if verbose else lines


def _label(layer: Layer) -> str:
    """A number alone says nothing, so short names get their kind."""
    both = f"{layer.name} {layer.kind}"
    plain = layer.role == "input" or layer.name.endswith("()") or layer.name == layer.kind
    return layer.name if plain or (len(both) > 21 and not layer.name.isdigit()) else both[:21]


def _shapes(layers: Sequence[Layer]) -> list[Text]:
    rows = (
        (layer.name, layer.kind, figure(p.skew), figure(p.kurtosis), f"{p.zeros:.0%}", f"{p.saturated:.0%}")
        for layer in layers
        for p in [layer.profile]
    )
    return table(("layer", "kind", "skew", "kurtosis", "zeros", "sat."), rows, (34, 14, 8, 8, 5, 5))


def _chosen(model: Structure, marks: dict[int, str]) -> list[int]:
    """Both ends, the first layers to blame, and even steps along the main path."""
    layers = model.record.start.layers
    main = [p for p in sorted(model.on_main) if layers[p].role in ("weight", "sum", "recurrent", "embedding")]
    pool = main if len(main) >= _ROWS / 2 else [p for p, layer in enumerate(layers) if layer.parameters or p in main]
    chosen = {0, 1, 2, len(layers) - 1, *list(marks)[:4]}
    count = min(len(pool), _ROWS - len(chosen))
    return sorted(chosen | {pool[round(step * (len(pool) - 1) / max(count - 1, 1))] for step in range(count)})


def _bars(values: Sequence[float | None]) -> tuple[Callable[[float | None], str], str]:
    """At least four decades, so that a healthy model looks flat."""
    powers = [math.log10(value) for value in values if value and math.isfinite(value)] or [0.0]
    high = math.ceil(max(powers))
    low = min(math.floor(min(powers)), high - 4)

    def bar(value: float | None) -> str:
        if not value or not math.isfinite(value):
            return " " * _BAR
        return ("#" * max(1, round(_BAR * (math.log10(value) - low) / (high - low)))).ljust(_BAR)

    return bar, f"1e{low} to 1e{high}"
