"""The gradient along a path, in a form that can be compared from layer to layer."""

from bisect import bisect_left
from itertools import groupby, pairwise

from initcheck.structure import Path, Structure


def gradient_stretches(model: Structure, path: Path) -> list[list[tuple[int, float]]]:
    """Runs of layers to compare.

    New layers and pretrained ones do not answer for each other, and a layer that the loss reads gets a gradient anew.
    """
    taps = sorted(model.tapped)

    def kind(pair: tuple[int, float]) -> tuple[bool, int]:
        return model.is_pretrained(pair[0]), bisect_left(taps, pair[0])

    runs = (list(run) for _, run in groupby(_gradient_along(model, path), kind))
    return [run for run in runs if len(run) > 1]


def _gradient_along(model: Structure, path: Path) -> list[tuple[int, float]]:
    """Hidden layers and the norms of their outputs' gradients, less what pooling and gates take by design.

    Where a norm removes a layer's scale it divides the gradient by that scale, so the two are multiplied.
    """
    found: list[tuple[int, float]] = []
    pooled = 1.0
    for source, position in pairwise((path.layers[0], *path.layers)):
        layer, before = model.layers[position], model.layers[source]
        if not layer.grad_norm or position in model.heads:
            continue
        if (layer.damps or position in model.junctions) and before.grad_norm:
            pooled *= max(1.0, layer.grad_norm / before.grad_norm)
        if layer.role in ("weight", "sum", "recurrent", "adjust", "embedding") and not _awaits_positions(
            model, position
        ):
            norm = model.next_norm[position]
            scale = layer.rms if norm and norm.role == "norm" else 1 / model.sine_multiplier(position)
            found.append((position, layer.grad_norm * scale / pooled))
    return found


def _awaits_positions(model: Structure, position: int) -> bool:
    """A lookup that is added to something else has not yet the stream's scale."""
    if model.layers[position].role not in ("embedding", "adjust") or (after := model.onward[position]) == model.end:
        return False
    matrix = model.matrix_at(position)
    return matrix is not None and matrix.use.job == "embedding" and model.layers[after].role == "sum"
