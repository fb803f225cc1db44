"""A linear layer's gradient norm without its gradient.

With inputs X and output gradients G, the weight's gradient is XᵀG, and its squared norm is the sum of
(XXᵀ) ∘ (GGᵀ). With few tokens those two Gram matrices cost far less than the gradient does. A convolution is a
linear layer whose tokens are patches.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.nn import functional as F

from initcheck.probe import moments
from initcheck.probe.tensors import is_plainly_saved

_CONVOLUTION = "ConvolutionBackward0"
# The name under which a product saves its input, and the place of its weight.
_OPERANDS = {"AddmmBackward0": ("mat1", 2), "MmBackward0": ("self", 1), _CONVOLUTION: ("input", 1)}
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
    right = _gram(gradient)
    if (size := right.trace()) == 0 and not gradient.any() and inputs.sum().isfinite():  # behind a gate
        return 0.0, 0.0
    left = _gram(inputs)
    if moments.in_range(left.trace(), inputs.numel()) and moments.in_range(size, gradient.numel()):
        terms = left * right  # NumPy's dot would set its own threads spinning against PyTorch's
        if (squares := terms.sum()) > 0.01 * terms.trace():
            return float(squares**0.5), 0.0
    return moments.norm(inputs.T @ gradient)


def _gram(rows: Tensor) -> np.ndarray:
    rows = rows.float()
    return rows.mm(rows.t()).numpy().astype(np.float64)


def _on_gradient(product: Any, key: int, norms: dict[int, moments.Pending], gradients: tuple[Tensor | None]) -> None:
    if gradients[0] is None:
        return
    kind = type(product).__name__
    inputs, gradient = getattr(product, f"_saved_{_OPERANDS[kind][0]}"), gradients[0].to_dense()
    if kind == _CONVOLUTION:
        inputs, gradient = _patches(inputs, *_window(product)), gradient.transpose(0, 1).flatten(1).T
    norms[key] = norm(inputs, gradient)


def _patches(images: Tensor, kernel: tuple, dilation: tuple, padding: tuple, stride: tuple) -> Tensor:
    """One a row. With the channels last, whole runs of values are copied, which `F.unfold` does one by one."""
    patches = F.pad(images.movedim(1, -1), (0, 0, padding[1], padding[1], padding[0], padding[0])).contiguous()
    for axis, size, gap, step in zip((1, 2), kernel, dilation, stride, strict=True):
        patches = patches.unfold(axis, gap * (size - 1) + 1, step)[..., ::gap]
    return patches.movedim(3, -1).flatten(3).flatten(0, 2)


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
    """Products that are the only use of a weight, each with that weight's node."""
    for product in uses:
        if (kind := type(product).__name__) not in _OPERANDS:
            continue
        saved, place = _OPERANDS[kind]
        others = [node for node, _ in product.next_functions]
        leaf = others.pop(place)
        if type(leaf).__name__ == "TBackward0" and uses[leaf] == 1 and not _has_hooked_transpose(product):
            leaf = leaf.next_functions[0][0]
        # Autograd skips a product that has nothing else to differentiate.
        if not (_is_leaf(leaf) and uses[leaf] == 1 and any(others)):
            continue
        weight = leaf.variable
        if type(weight) is not torch.nn.Parameter or weight._backward_hooks or not is_plainly_saved(product, saved):
            continue
        inputs = getattr(product, f"_saved_{saved}")
        if inputs.layout == weight.layout == torch.strided and weight.numel():
            cost = _tokens(product, inputs) * (len(weight) + weight.numel() / len(weight))
            if cost < _WORTH_IT.get(weight.dtype, 0) * weight.numel():
                yield product, leaf


def _has_hooked_transpose(product: Any) -> bool:
    return is_plainly_saved(product, "mat2") and bool(getattr(product._saved_mat2, "_backward_hooks", None))


def _tokens(product: Any, inputs: Tensor) -> float:
    """Infinite for a product that is not a plain one."""
    if type(product).__name__ != _CONVOLUTION:
        return len(inputs) if getattr(product, "_saved_alpha", 1) == 1 else math.inf
    planar = inputs.ndim == 4 and all(len(pair) == 2 for pair in _window(product))
    # PyTorch forms the weight's gradient along with the bias's, asked for or not.
    if not planar or product._saved_transposed or product._saved_groups > 1 or product.next_functions[2][0]:
        return math.inf
    return inputs.numel() / inputs.shape[1] / math.prod(product._saved_stride)


def _window(convolution: Any) -> tuple:
    kernel = convolution._saved_weight.shape[2:]
    return kernel, convolution._saved_dilation, convolution._saved_padding, convolution._saved_stride


def _is_leaf(node: Any) -> bool:
    return type(node).__name__ == "AccumulateGrad"
