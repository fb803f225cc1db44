"""What went into a custom kernel. No function mode sees one run, but autograd keeps its name and its inputs."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from initcheck.probe.roles import is_matrix


class Kernel(NamedTuple):
    name: str
    layers: tuple[int, ...]
    vectors: list[Tensor]  # learned ones, in the order of its arguments


def behind(output: Tensor, layer_made_by: Mapping[Any, int]) -> Kernel | None:
    """None unless a custom autograd function gave this tensor."""
    if not isinstance(output.grad_fn, BackwardCFunction):
        return None
    layers, vectors, seen = set(), [], set()
    waiting: list[Any] = [output.grad_fn]
    while waiting:
        if (node := waiting.pop()) is None or node in seen:
            continue
        seen.add(node)
        if node in layer_made_by and node is not output.grad_fn:
            layers.add(layer_made_by[node])
        elif not hasattr(node, "variable"):
            waiting += [earlier for earlier, _ in reversed(node.next_functions)]
        elif not is_matrix(node.variable):
            vectors.append(node.variable)
    return Kernel(type(output.grad_fn).__name__.removesuffix("Backward"), tuple(sorted(layers)), vectors)
