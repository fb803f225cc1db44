"""The gradient along a path, in a form that can be compared from layer to layer."""

from itertools import pairwise

from initcheck.structure import Path, Structure


def gradient_along(model: Structure, path: Path) -> list[tuple[int, float]]:
    """Hidden layers and the norms of their outputs' gradients, with pooling's share left out.

    Where a norm removes a layer's scale it divides the gradient by that scale, so the two are multiplied.
    """
    found: list[tuple[int, float]] = []
    pooled = 1.0
    for source, position in pairwise((path.layers[0], *path.layers)):
        layer, before = model.layers[position], model.layers[source]
        if not layer.grad_norm or position in model.heads:
            continue
        if layer.role == "pool" and before.grad_norm:
            pooled *= layer.grad_norm / before.grad_norm
        elif layer.role in ("weight", "sum", "recurrent", "adjust", "embedding"):
            scale = layer.rms if model.next_norm[position] or layer.role == "embedding" else 1.0
            found.append((position, layer.grad_norm * scale / pooled))
    return found
