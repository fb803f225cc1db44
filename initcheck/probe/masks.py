"""Weights under a fixed mask, as pruning and autoregressive models have. They are plain weights with smaller fans."""

import math
from collections.abc import Mapping

from torch import Tensor
from torch.linalg import vector_norm

from initcheck.probe import samples
from initcheck.probe.roles import Call, is_matrix
from initcheck.record import Use

_PICKED = 1.1  # the size of the weights that are left, over that of all


def mask_in(call: Call) -> Tensor | None:
    """What a matrix is multiplied by, if that is fixed and has its shape. Its values are looked at later."""
    if call.op != "mul" or len(call.operands) != 2 or len(learned := call.learned) != 1:
        return None
    weight, tag = learned[0]
    mask = next(tensor for tensor, _ in call.operands if tensor is not weight)
    return mask if not tag.bent and is_matrix(weight) and mask.shape == weight.shape else None


def density(mask: Tensor, call: Call) -> Tensor:
    """On the device. NaN unless the mask holds only zeros and ones, and did not pick the weights by their size."""
    ones = (mask == 1).count_nonzero()
    share = ones / mask.numel()
    left, whole = (vector_norm(values.detach()) for values in (call.output, call.learned[0][0]))
    return share.where((ones == mask.count_nonzero()) & (left <= _PICKED * share.sqrt() * whole), math.nan)


def with_smaller_fans(uses: Mapping[str, Use], densities: Mapping[str, Tensor]) -> dict[str, Use]:
    found = dict(uses)
    for name, share in zip(densities, map(float, samples.arrays(list(densities.values()))), strict=True):
        if (use := uses.get(name)) and use.masked and share > 0:
            fan_in, fan_out = (max(1, round(fan * share)) for fan in (use.fan_in, use.fan_out))
            found[name] = use._replace(fan_in=fan_in, fan_out=fan_out, direct=True)
    return found
