"""What can be read off a model without running it."""

import math

import torch

from initcheck.probe import samples
from initcheck.probe.anatomy import Anatomy


def bad_statistics(anatomy: Anatomy) -> dict[str, str]:
    """Running statistics that train mode never reads, and that break the model in eval mode."""
    names = [name for name in anatomy.buffers if name.rpartition(".")[2] in ("running_mean", "running_var")]
    found = {}
    for name, values in zip(names, samples.arrays([anatomy.buffers[name] for name in names]), strict=True):
        if not math.isfinite(values.sum()):
            found[name] = "is not finite"
        elif name.endswith("var") and values.min() < 0:
            found[name] = "is negative"
        elif name.endswith("var") and values.max() == 0:
            found[name] = "is zero"
    return found


def broken_ties(anatomy: Anatomy) -> tuple[tuple[str, ...], ...]:
    """Ties that a transformers model declares and does not have. A tie's second name is no parameter's own."""
    declared = getattr(anatomy.model, "all_tied_weights_keys", None) or {}
    own = anatomy.parameters
    return tuple((source, copy) for copy, source in declared.items() if copy in own and source in own)


def is_lazy(module: torch.nn.Module) -> bool:
    """It holds a tensor that has no shape yet."""
    tensors = (*module._parameters.values(), *module._buffers.values())
    return any(tensor is not None and torch.nn.parameter.is_lazy(tensor) for tensor in tensors)
