"""Raising for values that a GPU's kernels would assert on. After an assert, the process has lost the GPU for good."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from initcheck.probe import ops

ASSERTING = ops.LOOKUPS | {"cross_entropy", "nll_loss", "one_hot", "binary_cross_entropy", "multinomial"}


def require_in_bounds(op: str, tensors: list[Tensor], args: tuple, kwargs: dict) -> None:
    """`tensors` are those among the arguments. It waits for the device."""
    for what, values, high in _bounded(op, tensors, args, kwargs):
        if type(values) is Tensor and not values.is_nested and values.numel():
            for found in torch.stack(values.detach().aminmax()).tolist():
                if not 0 <= found <= high:
                    raise ValueError(f"{what} is {found}, outside 0 to {high}")


def _bounded(op: str, tensors: list[Tensor], args: tuple, kwargs: dict) -> Iterator[tuple[str, Tensor, float]]:
    first = tensors[0]
    if op in ops.LOOKUPS:
        indices, table = sorted(tensors[:2], key=Tensor.is_floating_point)  # `torch.embedding` has the table first
        yield "an index", indices, len(table) - 1
    elif op == "one_hot":
        classes = ops.argument(args, kwargs, 1, "num_classes", -1)
        yield "a label", first, math.inf if classes == -1 else classes - 1
    elif op == "multinomial":
        yield "a probability", first, torch.finfo(first.dtype).max
    elif op == "binary_cross_entropy":
        yield "a probability", first, 1
        yield "a target", tensors[1], 1
    elif not (labels := tensors[1]).is_floating_point():
        counted = labels.where(labels != kwargs.get("ignore_index", -100), 0)
        yield "a label", counted, first.shape[min(1, first.ndim - 1)] - 1
