"""Signal and gradient over depth, as the comparisons and the charts show them."""

from typing import NamedTuple

from initcheck.rules.base import ratio
from initcheck.structure import Structure


class Depth(NamedTuple):
    """The hidden layers of the main path, at the untouched start."""

    positions: list[int]
    stds: list[float]
    gradients: list[float]

    @property
    def signal_change(self) -> float | None:
        """Last against first."""
        return ratio(self.stds[-1], self.stds[0]) if len(self.stds) > 1 else None

    @property
    def gradient_change(self) -> float | None:
        """First against last, the way that it travels."""
        return ratio(self.gradients[0], self.gradients[-1]) if len(self.gradients) > 1 else None


def over_depth(model: Structure) -> Depth:
    layers = model.record.start.layers
    path = max((path.layers for path in model.main_paths), key=len, default=())
    steps = [p for p in path if layers[p].role in ("weight", "sum", "recurrent", "embedding", "adjust")]
    hidden = [p for p in steps if p not in model.heads] or steps
    return Depth(hidden, [layers[p].std for p in hidden], [layers[p].grad_norm or 0.0 for p in hidden])
