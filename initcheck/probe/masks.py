"""Weights under a fixed mask, as pruning and autoregressive models have. They are plain weights with smaller fans."""

import math
from collections.abc import Mapping

from torch import Tensor

from initcheck.probe import samples
from initcheck.probe.roles import Call, is_matrix
from initcheck.record import Use


def mask_in(call: Call) -> Tensor | None:
    """What a matrix is multiplied by, if that is fixed and has its shape. Its values are looked at later."""
    if call.op != "mul" or len(call.operands) != 2 or len(learned := call.learned) != 1:
        return None
    weight, tag = learned[0]
    mask = next(tensor for tensor, _ in call.operands if tensor is not weight)
    return mask if not tag.bent and is_matrix(weight) and mask.shape == weight.shape else None


def density(mask: Tensor) -> Tensor:
    """NaN unless it holds only zeros and ones. It stays on the device."""
    ones = (mask == 1).count_nonzero()
    return (ones / mask.numel()).where(ones == mask.count_nonzero(), math.nan)


def with_smaller_fans(uses: Mapping[str, Use], densities: Mapping[str, Tensor]) -> dict[str, Use]:
    found = dict(uses)
    for name, share in zip(densities, map(float, samples.arrays(list(densities.values()))), strict=True):
        if (use := uses.get(name)) and use.masked and share > 0:
            fan_in, fan_out = (max(1, round(fan * share)) for fan in (use.fan_in, use.fan_out))
            found[name] = use._replace(fan_in=fan_in, fan_out=fan_out, direct=True)
    return found
