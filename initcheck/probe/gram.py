"""A linear layer's gradient norm without its gradient.

With inputs X and output gradients G, the weight's gradient is XᵀG, and its squared norm is the sum of
(XXᵀ) ∘ (GGᵀ). With few tokens those two Gram matrices cost far less than the gradient does.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from initcheck.probe import moments
from initcheck.probe.tensors import is_plainly_saved

_INPUT_OF = {"AddmmBackward0": "mat1", "MmBackward0": "self"}
# The share of the gradient's arithmetic up to which it pays. Gram matrices are always in float32.
_WORTH_IT = {torch.float32: 0.75, torch.bfloat16: 0.1}


def divert(objective: Tensor, norms: dict[int, moments.Pending], hooks: list) -> list[Tensor] | None:
    """The leaves that `backward` should be limited to. It puts the norm of each other one in `norms`, by id.

    Remove the `hooks` afterwards: each holds its own node, in a cycle that the collector cannot see.
    """
    uses = _uses(objective.grad_fn)
    # A function written in Python may run a backward pass of its own, as a reentrant checkpoint does.
    if any(isinstance(node, BackwardCFunction) for node in uses):
        return None
    diverted = set()
    for product, leaf in _lone_products(uses):
        hooks.append(product.register_prehook(partial(_on_gradient, product, id(leaf.variable), norms)))
        diverted.add(leaf)
    return [node.variable for node in uses if _is_leaf(node) and node not in diverted] if diverted else None


def norm(inputs: Tensor, gradient: Tensor) -> moments.Pending:
    """Of `inputs.T @ gradient`, which is formed after all where float32 loses range or the terms cancel."""
    left, right = _gram(inputs), _gram(gradient)
    if moments.in_range(left.trace(), inputs.numel()) and moments.in_range(right.trace(), gradient.numel()):
        terms = left * right  # NumPy's dot would set its own threads spinning against PyTorch's
        if (squares := terms.sum()) > 0.01 * terms.trace():
            return float(squares**0.5), 0.0
    return moments.norm(inputs.T @ gradient)


def _gram(rows: Tensor) -> np.ndarray:
    rows = rows.float()
    return rows.mm(rows.t()).numpy().astype(np.float64)


def _on_gradient(product: Any, key: int, norms: dict[int, moments.Pending], gradients: tuple[Tensor | None]) -> None:
    if gradients[0] is not None:
        norms[key] = norm(getattr(product, f"_saved_{_INPUT_OF[product.name()]}"), gradients[0].to_dense())


def _uses(root: Any) -> dict[Any, int]:
    """Every node of an autograd graph, and how many edges lead to it."""
    uses = {} if root is None else {root: 1}
    waiting = list(uses)
    while waiting:
        for node, _ in waiting.pop().next_functions:
            if node in uses:
                uses[node] += 1
            elif node is not None:
                uses[node] = 1
                waiting.append(node)
    return uses


def _lone_products(uses: dict[Any, int]) -> Iterator[tuple[Any, Any]]:
    """Matrix products that are the only use of a weight, each with that weight's node."""
    for product in uses:
        if (saved := _INPUT_OF.get(type(product).__name__)) is None:
            continue
        *others, (leaf, _) = product.next_functions
        if type(leaf).__name__ == "TBackward0" and uses[leaf] == 1:
            leaf = leaf.next_functions[0][0]
        # Autograd skips a product that has nothing else to differentiate.
        if not (_is_leaf(leaf) and uses[leaf] == 1 and any(node is not None for node, _ in others)):
            continue
        weight = leaf.variable
        if type(weight) is not torch.nn.Parameter or weight._backward_hooks or not is_plainly_saved(product, saved):
            continue
        inputs = getattr(product, f"_saved_{saved}")
        cheap = len(inputs) * sum(weight.shape) < _WORTH_IT.get(weight.dtype, 0) * weight.numel()
        if cheap and inputs.layout == weight.layout == torch.strided and getattr(product, "_saved_alpha", 1) == 1:
            yield product, leaf


def _is_leaf(node: Any) -> bool:
    return type(node).__name__ == "AccumulateGrad"
