"""The few modules that a `layers` spec needs beyond torch.nn."""

import torch
from torch import Tensor, nn


def through(layer: nn.Module, x: Tensor) -> Tensor:
    """Attention attends to its own input; a recurrent layer passes on its sequence."""
    result = layer(x, x, x, need_weights=False) if isinstance(layer, nn.MultiheadAttention) else layer(x)
    return result[0] if isinstance(result, tuple) else result


class Stack(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        for layer in self:
            x = through(layer, x)
        return x


class Residual(nn.Module):
    def __init__(self, branch: nn.Module, shortcut: nn.Module | None = None) -> None:
        super().__init__()
        self.branch, self.shortcut = branch, shortcut

    def forward(self, x: Tensor) -> Tensor:
        return (x if self.shortcut is None else self.shortcut(x)) + self.branch(x)


class LastStep(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x[:, -1]


class MeanPool(nn.Module):
    """The mean over a sequence."""

    def forward(self, x: Tensor) -> Tensor:
        return x.mean(1)


class Transpose(nn.Module):
    def __init__(self, dim0: int = 1, dim1: int = 2) -> None:
        super().__init__()
        self.dims = (dim0, dim1)

    def forward(self, x: Tensor) -> Tensor:
        return x.transpose(*self.dims)


class PositionalEmbedding(nn.Module):
    """Adds a learned vector to each position of a sequence."""

    def __init__(self, positions: int, embed_dim: int) -> None:
        super().__init__()
        self.table = nn.Parameter(torch.empty(positions, embed_dim).normal_(0, 0.02))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.table
