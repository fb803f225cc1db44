"""A linear layer's gradient norm without its gradient.

With inputs X and output gradients G, the weight's gradient is XᵀG, and its squared norm is the sum of
(XXᵀ) ∘ (GGᵀ). With few tokens those two Gram matrices cost far less than the gradient does.
"""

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
    rows = rows.float().contiguous()
    return onednn.row_products(rows, rows).numpy().astype(np.float64)
