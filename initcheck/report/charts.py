"""The HTML report's charts, drawn by matplotlib as inline SVG."""

import io
import math
from collections.abc import Sequence

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from initcheck.report.comparison import Runs
from initcheck.report.depth import over_depth
from initcheck.report.words import printable
from initcheck.rules.base import RANK

_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "initcheck",
    "text.parse_math": False,
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "legend.frameon": False,
}
_STEP_LINES = 24


def charts(runs: Runs) -> list[str]:
    measured = [(printable(label)[-40:], report) for label, report in runs if report.structure]
    if not measured:
        return []
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        stepped = any(report.structure and report.structure.record.steps for _, report in measured)
        return [_svg(_depth(measured)), *([_svg(_steps(measured))] if stepped else [])]


def _depth(runs: Runs) -> Figure:
    figure, signal, gradient = _pair(
        "Signal: std of each layer's output", "Gradient: norm at each layer's output", "position in call order"
    )
    for number, (label, report) in enumerate(runs):
        assert report.structure is not None
        layers, depth, colour = (report.structure.record.start.layers, over_depth(report.structure), f"C{number}")
        marker = "o" if len(depth.positions) < 60 else ""
        for axes, line, everywhere in (
            (signal, depth.stds, [layer.std for layer in layers]),
            (gradient, depth.gradients, [layer.grad_norm or 0 for layer in layers]),
        ):
            name = "main path" if len(runs) == 1 else label
            zero = " (all zero)" if line and not any(line) else ""
            axes.plot(depth.positions, _powers(line), color=colour, marker=marker, markersize=4, label=name + zero)
            if len(runs) == 1:
                axes.plot(
                    _powers(everywhere),
                    ".",
                    color="0.7",
                    markersize=3,
                    zorder=1,
                    label="other layers",
                    rasterized=len(layers) > 500,
                )
    best = min((report for _, report in runs), key=lambda report: RANK.get(report.verdict, 0))
    assert best.structure is not None
    depth, limits = over_depth(best.structure), best.thresholds
    _limits(signal, depth.stds[:1], limits.activation_band, limits.activation_drift, "first")
    _limits(gradient, depth.gradients[-1:], limits.gradient_band, limits.gradient_flow, "last")
    return _finished(figure)


def _steps(runs: Runs) -> Figure:
    figure, loss, gradient = _pair("Loss", "Gradient norm of each weight", "optimizer step")
    for number, (label, report) in enumerate(runs):
        assert report.structure is not None
        steps, matrices = report.structure.record.steps, report.structure.matrices
        numbers = range(1, len(steps) + 1)
        loss.plot(numbers, [step.loss for step in steps], color=f"C{number}", label=label)
        shown = matrices[:: max(1, math.ceil(len(matrices) / _STEP_LINES))]
        for depth, matrix in enumerate(shown):
            single = len(runs) == 1
            colour = matplotlib.colormaps["viridis"](0.9 * depth / len(shown)) if single else f"C{number}"
            name = printable(matrix.name)[-30:] if single and matrix in (shown[0], shown[-1]) else None
            norms = _powers([step.grad_norms.get(matrix.name, 0) for step in steps])
            gradient.plot(numbers, norms, color=colour, linewidth=1, label=name)
    return _finished(figure, linear=loss)


def _pair(left: str, right: str, across: str) -> tuple[Figure, Axes, Axes]:
    figure = Figure(figsize=(11, 4))
    figure.subplots_adjust(left=0.07, right=0.98, top=0.92, bottom=0.28, wspace=0.16)
    first, second = figure.subplots(1, 2)
    for axes, title in ((first, left), (second, right)):
        axes.set(title=title, xlabel=across)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(axis="y", color="0.92")
    return figure, first, second


def _limits(axes: Axes, anchor: Sequence[float], band: float, limit: float, end: str) -> None:
    if anchor and 0 < anchor[0] < math.inf:
        centre, warn, fail = math.log10(anchor[0]), math.log10(band), math.log10(limit)
        axes.axhspan(
            centre - warn,
            centre + warn,
            color="#2a9d5c",
            alpha=0.12,
            linewidth=0,
            label=f"within {band:g}x of the {end}",
        )
        axes.axhline(centre + fail, color="#c0392b", linestyle="--", linewidth=1, label=f"{limit:g}x limit")
        axes.axhline(centre - fail, color="#c0392b", linestyle="--", linewidth=1)


def _powers(values: Sequence[float]) -> np.ndarray:
    """Powers of ten on a linear axis: matplotlib's own log axis overflows on values like 1e300."""
    array = np.array(values, dtype=float)
    return np.log10(np.where((array > 0) & np.isfinite(array), array, np.nan))


def _finished(figure: Figure, linear: Axes | None = None) -> Figure:
    for axes in figure.axes:
        if axes is not linear:
            low, high = axes.get_ylim()
            axes.set_ylim(math.floor(low), math.ceil(high))
            axes.yaxis.set_major_locator(MaxNLocator(integer=True))
            axes.yaxis.set_major_formatter(lambda power, _: f"1e{power:.0f}" if round(power) else "1")
        else:
            axes.yaxis.set_major_formatter("{x:.3g}")
        if axes.get_legend_handles_labels()[1]:
            axes.legend(loc="upper left", bbox_to_anchor=(0, -0.18), ncols=3, fontsize=9, borderaxespad=0)
    return figure


def _svg(figure: Figure) -> str:
    buffer = io.StringIO()
    figure.savefig(buffer, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")), dpi=130)
    return buffer.getvalue()[buffer.getvalue().index("<svg") :]
