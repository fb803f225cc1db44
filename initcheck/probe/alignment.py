"""Whether two weights in a row were trained together, and whether a head was trained on these labels.

Gradient descent changes how alike two units' incoming weights are by as much as it changes how alike their outgoing
weights are. Independent draws have no such link.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from initcheck.probe.sharded import whole
from initcheck.record import Use

_UNITS, _VALUES = 256, 512
_CLASSES, _SAMPLES = 32, 4096
_FEWEST = 8  # units, and values of each: with fewer, chance agrees far more often than a normal distribution says
_BUILT_ALIKE = 0.999


def alignment(first: Tensor, first_use: Use, second: Tensor, second_use: Use) -> float | None:
    """In standard errors, for the units that `first` makes and `second` reads. None where it cannot be told."""
    if min(first.ndim, second.ndim) < 2 or max(first_use.unit_axis, second_use.unit_axis) > 1:
        return None
    made, read = first_use.unit_axis, 1 - second_use.unit_axis
    if first.shape[made] != second.shape[read] or not first.layout == second.layout == torch.strided:
        return None
    incoming, outgoing = _likeness(first, made), _likeness(second, read)
    if incoming is None or outgoing is None or torch.allclose(incoming, outgoing, atol=1e-3):  # or one is a transpose
        return None
    return (incoming.sign() * outgoing.sign()).sum().item() / math.sqrt(len(incoming))


def label_fit(scores: Tensor, labels: Tensor, counts: Tensor) -> float:
    """How far each class favours its own score, in standard errors. `scores` has the classes last.

    A fresh head is as likely with its units in any other order, so this holds however the samples cluster.
    """
    classes = counts.topk(min(int(counts.count_nonzero()), _CLASSES)).indices.to(scores.device)
    rows = scores.reshape(-1, scores.shape[-1])[:_SAMPLES].index_select(1, classes).float().cpu().double()
    members = (labels.flatten()[:_SAMPLES] == classes[:, None]).cpu().double()
    means = members @ rows / members.sum(1, keepdim=True).clamp_min(1)
    means = F.normalize(means - means.mean(0), dim=0, eps=1e-30)  # so that no unit outweighs the others
    means -= means.mean(1, keepdim=True)
    return (means.trace() * math.sqrt(max(len(classes) - 1, 0)) / means.norm()).nan_to_num().item()


def _likeness(weight: Tensor, axis: int) -> Tensor | None:
    """The cosine of each pair of units. None where a mask, copies or mirrors make units alike by design."""
    units = whole(weight.detach()).movedim(axis, 0)[:_UNITS].flatten(1)[:, :_VALUES]
    if min(units.shape) < _FEWEST or not units.is_floating_point() or (units == 0).sum() > units.numel() / 10:
        return None
    units = units.cpu().float()
    low, high = units.flatten()[:4096].quantile(units.new_tensor([0.02, 0.98]))
    units = units.clamp(low, high)  # an outlier would shift its whole column
    units = F.normalize(units - units.mean(0), eps=1e-30)
    cosines = (units @ units.T)[tuple(torch.triu_indices(len(units), len(units), 1, device="cpu"))]
    return cosines - cosines.mean() if cosines.abs().max() < _BUILT_ALIKE else None
