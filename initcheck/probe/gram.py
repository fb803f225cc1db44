"""A linear layer's gradient norm without its gradient.

With inputs X and output gradients G, the weight's gradient is XᵀG, and its squared norm is the sum of
(XXᵀ) ∘ (GGᵀ). With few tokens those two Gram matrices cost far less than the gradient does.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from initcheck.probe import moments, onednn

# The share of the gradient's arithmetic up to which it pays. Gram matrices are always in float32.
_WORTH_IT = {torch.float32: 0.75, torch.bfloat16: 0.1}


def pays(tokens: float, weight: Tensor) -> bool:
    size, rows = weight.numel(), weight.shape[0]
    return tokens * (rows + size / rows) < _WORTH_IT.get(weight.dtype, 0) * size


def norm(inputs: Tensor, gradient: Tensor) -> moments.Pending:
    return norms([inputs], [gradient])[0]


def norms(inputs: Sequence[Tensor], gradients: Sequence[Tensor]) -> list[moments.Pending]:
    """For layers of one shape. A gradient is formed after all where float32 loses range or the terms cancel."""
    right = _grams(gradients)
    if not (right.any() or any(map(Tensor.any, gradients))) and all(x.sum().isfinite() for x in inputs):
        return [(0.0, 0.0)] * len(inputs)  # behind a gate
    left = _grams(inputs)
    terms = left * right  # NumPy's dot would set its own threads spinning against PyTorch's
    sizes = np.stack([terms.sum((1, 2)), *(each.trace(0, 1, 2) for each in (terms, left, right))], 1).tolist()
    return [
        (squares**0.5, 0.0)
        if squares > 0.01 * diagonal and moments.in_range(x_size, x.numel()) and moments.in_range(g_size, g.numel())
        else moments.norm(x.T @ g)
        for (squares, diagonal, x_size, g_size), x, g in zip(sizes, inputs, gradients, strict=True)
    ]


def _grams(matrices: Sequence[Tensor]) -> np.ndarray:
    if len(matrices) == 1:
        rows = matrices[0].float().contiguous()
        return onednn.row_products(rows, rows).numpy().astype(np.float64)[None]
    stacked = torch.stack(tuple(matrices)).float()
    return stacked.bmm(stacked.mT).numpy().astype(np.float64)
