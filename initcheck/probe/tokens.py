"""Whether learned queries or tokens all get the same gradient, which would keep equal ones equal."""

from functools import partial

import torch
from torch import Tensor

from initcheck.probe import samples
from initcheck.probe.roles import is_matrix
from initcheck.probe.tensors import is_sharded
from initcheck.probe.tracer import Tracer

_ROUNDING = 1e-5
_MOST_VALUES = 1 << 22


class TokenGradients:
    """Make it between the forward and the backward pass."""

    def __init__(self, tracer: Tracer) -> None:
        self._sizes: dict[str, Tensor] = {}
        attends = any(node.role == "attention" for node in tracer.graph.nodes)
        for name, use in tracer.uses.items() if attends else ():
            if use.job in ("other", "bias") and _could_be_tokens(table := tracer.anatomy.parameters[name]):
                tracer.graph.hooks.append(table.register_hook(partial(self._read, name)))

    def in_step(self) -> frozenset[str]:
        arrived = zip(self._sizes, samples.arrays(list(self._sizes.values())), strict=True)
        return frozenset(name for name, (apart, peak) in arrived if apart < _ROUNDING * peak)

    def _read(self, name: str, gradient: Tensor | None) -> None:
        if gradient is not None and gradient.layout == torch.strided:
            rows = gradient.detach().squeeze().flatten(0, -2)
            self._sizes[name] = torch.stack([(rows - rows[0]).abs().max(), rows.abs().max()])


def _could_be_tokens(table: Tensor) -> bool:
    sized = table.ndim > 1 and is_matrix(table) and table.numel() <= _MOST_VALUES
    return sized and table.requires_grad and not is_sharded(table)
