"""Taking weights out of autograd's backward pass, where their gradient's norm is cheaper to get another way.

Every activation's gradient still comes from autograd, so no other figure changes.
"""

from collections.abc import Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from initcheck.probe import convolutions, gram, moments
from initcheck.probe.backlog import Backlog
from initcheck.probe.convolutions import Shortcut
from initcheck.probe.tensors import is_plainly_saved

type Node = Any  # of an autograd graph
_SMALL = 1 << 15  # values
_CONVOLUTION = "ConvolutionBackward0"
# The name under which a product saves its input, and the place of its weight.
_OPERANDS = {"AddmmBackward0": ("mat1", 2), "MmBackward0": ("self", 1), _CONVOLUTION: ("input", 1)}


class Diversion:
    def __init__(self, norms: dict[int, moments.Pending]) -> None:
        """It puts the norm of each weight that it takes out in `norms`, by id."""
        self._norms, self._small = norms, Backlog(partial(_take_together, norms))

    def leaves(self, objective: Tensor, hooks: list) -> list[Tensor] | None:
        """Those that `backward` should be limited to.

        Remove the `hooks` afterwards: each holds its own node, in a cycle that the collector cannot see.
        """
        uses = _uses(objective.grad_fn)
        # A function written in Python may run a backward pass of its own, as a reentrant checkpoint does.
        if any(issubclass(kind, BackwardCFunction) for kind in set(map(type, uses))):
            return None
        diverted: set[int] = set()
        for node in uses:
            if type(node).__name__ in _OPERANDS and (shortcuts := _shortcuts(node, uses)):
                hooks.append(node.register_prehook(partial(self._on_gradient, node, shortcuts)))
                diverted.update(shortcuts)
        left = [node.variable for node in uses if _is_leaf(node) and id(node.variable) not in diverted]
        return left if diverted else None

    def finish(self) -> None:
        self._small.work_off()

    def _on_gradient(self, product: Node, shortcuts: dict[int, Shortcut], gradients: tuple[Tensor | None]) -> None:
        if gradients[0] is not None:
            inputs, gradient = _inputs(product), gradients[0].to_dense()
            for key, shortcut in shortcuts.items():
                if shortcut is gram.norm and (size := inputs.numel() + gradient.numel()) <= _SMALL:
                    self._small.add((inputs.shape, gradient.shape), (key, inputs, gradient.clone()), size)
                else:
                    self._norms[key] = shortcut(inputs, gradient)


@torch.no_grad()
def _take_together(norms: dict[int, moments.Pending], _: Hashable, waiting: list[tuple[int, Tensor, Tensor]]) -> None:
    keys, inputs, gradients = zip(*waiting, strict=True)
    norms.update(zip(keys, gram.norms(inputs, gradients), strict=True))


def _uses(root: Node) -> dict[Node, int]:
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


def _shortcuts(product: Node, uses: dict[Node, int]) -> dict[int, Shortcut] | None:
    """By the id of the parameter."""
    kind = type(product).__name__
    saved, place = _OPERANDS[kind]
    others = [node for node, _ in product.next_functions]
    edge = others.pop(place)
    # PyTorch forms a kernel's gradient along with the bias's, asked for or not, so both go or neither does.
    bias_edge = others.pop() if kind == _CONVOLUTION else None
    if type(edge).__name__ == "TBackward0" and uses[edge] == 1 and not _has_hooked_transpose(product):
        edge = edge.next_functions[0][0]
    weight, bias = _lone_parameter(edge, uses), _lone_parameter(bias_edge, uses)
    # Autograd skips a product that has nothing else to differentiate.
    if weight is None or (bias_edge and bias is None) or not (any(others) and is_plainly_saved(product, saved)):
        return None
    if (inputs := _inputs(product)).layout != torch.strided:
        return None
    if kind != _CONVOLUTION:
        pays = getattr(product, "_saved_alpha", 1) == 1 and gram.pays(len(inputs), weight)
        return {id(weight): gram.norm} if pays else None
    window = convolutions.Window(
        weight.shape[2:], product._saved_dilation, product._saved_padding, product._saved_stride
    )
    if product._saved_transposed or not (found := convolutions.shortcut(inputs, weight, window, product._saved_groups)):
        return None
    return {id(weight): found} if bias is None else {id(weight): found, id(bias): convolutions.bias_norm}


def _lone_parameter(node: Node, uses: dict[Node, int]) -> Tensor | None:
    """A plain one with no other use, whose gradient no hook would change."""
    if not (_is_leaf(node) and uses[node] == 1):
        return None
    leaf = node.variable
    plain = type(leaf) is torch.nn.Parameter and leaf.layout == torch.strided and leaf.numel()
    return leaf if plain and not leaf._backward_hooks else None


def _inputs(product: Node) -> Tensor:
    return getattr(product, f"_saved_{_OPERANDS[type(product).__name__][0]}")


def _has_hooked_transpose(product: Node) -> bool:
    return is_plainly_saved(product, "mat2") and bool(getattr(product._saved_mat2, "_backward_hooks", None))


def _is_leaf(node: Node) -> bool:
    return type(node).__name__ == "AccumulateGrad"
