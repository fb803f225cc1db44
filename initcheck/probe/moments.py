"""Exact means, stds and norms of tensors of any size, scale and dtype.

Float32 sums are fast, but overflow, underflow, and cancel when the mean dwarfs the std. So they are
tried first and checked; float64 takes over where they cannot be trusted. On a GPU that check would
wait for the device, so it comes later (`hurried`), or float64 is used at once. The results stay there until `fetch`.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

CHUNK = 1 << 21  # stays in cache for the second reduction
_DEVICE_CHUNK = 1 << 24
_ROW = 2048
_ONE_ROW = 1 << 16
_CHEAP_TO_WIDEN = 1 << 22
_EPSILON = torch.finfo(torch.float32).eps
SMALL = 4096
type Pair = tuple[float, float]
type Pending = Pair | Tensor


class Hurried(NamedTuple):
    """Two numbers on a device, and what makes a mean and std of them. That gives None where they cannot be trusted."""

    parts: tuple[Tensor, Tensor]
    finish: Callable[[float, float], Pair | None]


def real(tensor: Tensor) -> Tensor:
    """A dense, real tensor outside autograd with the same values."""
    if tensor.requires_grad:
        tensor = tensor.detach()
    if tensor.is_sparse:
        return tensor.coalesce().values()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def stays_on_device(tensor: Tensor) -> bool:
    """Apple's GPUs have no float64, so they take the CPU's way."""
    return not (tensor.is_cpu or tensor.is_mps)


def mean_and_std(tensor: Tensor) -> Pending:
    if stays_on_device(tensor):
        return in_float64(_flat(tensor))
    total = squares = 0.0
    for rows in _float32_rows(tensor, CHUNK):
        total += rows.sum().item()
        squares += _squares(rows)
    return from_sums(total, squares, tensor.numel()) or careful(tensor)


def norm(tensor: Tensor) -> Pending:
    """The L2 norm, as the first of a pair so that `fetch` serves both."""
    if stays_on_device(tensor):
        return _wide_norm(tensor).expand(2)
    chunks = _float32_rows(tensor, _DEVICE_CHUNK if tensor.dtype == torch.float32 else CHUNK)
    return from_squares(sum(map(_squares, chunks)), tensor)


def _wide_norm(tensor: Tensor) -> Tensor:
    """The only reduction that widens to float64 as it reads. The others make a float64 copy first."""
    return torch._foreach_norm([_flat(tensor)], 2, dtype=torch.float64)[0]


def hurried(tensor: Tensor) -> Hurried:
    """With few calls and no large copy. The tensor has two values or more."""
    count = tensor.numel()
    if tensor.dtype == torch.float32 or (tensor.itemsize < 4 and count <= _CHEAP_TO_WIDEN):
        return Hurried(torch.var_mean(tensor.float()), _from_variance)
    # `var_mean` would round its results to the tensor's dtype, so this reads it twice.
    total = tensor.sum(dtype=torch.promote_types(tensor.dtype, torch.float32))
    return Hurried((total, _wide_norm(tensor)), partial(_from_sum_and_norm, count))


def _from_variance(variance: float, mean: float) -> Pair | None:
    constant = variance == 0 and (mean == 0 or in_range((mean * _EPSILON) ** 2, 1))  # or tiny squares were lost
    return (mean, math.sqrt(variance)) if constant or in_range(variance, 1) else None


def _from_sum_and_norm(count: int, total: float, length: float) -> Pair | None:
    return from_sums(total, length * length, count, least_share=1e-3) if length else (0.0, 0.0)


def from_squares(squares: float, tensor: Tensor) -> Pair:
    """The tensor's norm from its float32 sum of squares, or taken anew where that cannot be trusted."""
    count = tensor.numel()
    if count == 0 or in_range(squares, count):
        return math.sqrt(squares), 0.0
    mean, std = careful(tensor)
    return math.hypot(mean * math.sqrt(count), std * math.sqrt(count - 1)), 0.0


def _row_norms(rows: Tensor) -> list[Pending]:
    if stays_on_device(rows):
        return list(vector_norm(rows, dim=1, dtype=torch.float64)[:, None].expand(-1, 2))
    lengths = vector_norm(rows.float(), dim=1).tolist()
    return [(x, 0.0) if in_range(x * x, rows.shape[1]) else norm(rows[index]) for index, x in enumerate(lengths)]


def norms(tensors: Sequence[Tensor]) -> list[float]:
    """For many tensors at once. The small ones are stacked, since a call costs more than their values do."""
    found: dict[int, Pending] = {}
    small: dict[tuple, dict[int, Tensor]] = defaultdict(dict)
    for position, tensor in enumerate(map(real, tensors)):
        if 0 < tensor.numel() <= SMALL:
            small[tensor.shape, tensor.dtype, tensor.device][position] = tensor
        else:
            found[position] = norm(tensor)
    for group in small.values():
        found.update(zip(group, _row_norms(torch.stack(list(group.values())).reshape(len(group), -1)), strict=True))
    return [pair[0] for pair in fetch([found[position] for position in range(len(tensors))])]


def from_sums(total: float, squares: float, count: int, least_share: float = 0.1) -> Pair | None:
    """Mean and std from float32 sums. None if those are out of range, or the variance is too small a share of them."""
    deviations = squares - total * total / count
    if count > 1 and in_range(squares, count) and deviations > least_share * squares:
        return total / count, math.sqrt(deviations / (count - 1))
    return None


def careful(tensor: Tensor) -> Pair:
    flat = _flat(tensor)
    low, high = (bound.item() for bound in torch.aminmax(flat))
    if not (math.isfinite(low) and math.isfinite(high)):
        return (low if math.isfinite(high) else high), math.nan  # NaN only if there is one
    if low == high:
        return low, 0.0
    mean, std = in_float64(flat.cpu() if flat.is_mps else flat).tolist()
    return mean, std


def in_float64(flat: Tensor) -> Tensor:
    """Mean and std, left on the device. Shifting by one of the values avoids cancellation."""
    count = flat.numel()
    if count <= (_ONE_ROW if flat.is_cpu else _DEVICE_CHUNK):  # fewer calls, but more work for each value
        std, mean = torch.std_mean(flat.double(), correction=int(count > 1))
        return _unless_overflowed(mean, std, flat)
    shift = flat[:1].double()
    sums = shift.new_zeros(2)
    for chunk in flat.split(CHUNK if flat.is_cpu else _DEVICE_CHUNK):
        shifted = chunk - shift
        sums += torch.stack([shifted.sum(), shifted.dot(shifted)])
    variance = (sums[1] - sums[0] ** 2 / count).clamp_min(0) / max(count - 1, 1)
    return _unless_overflowed(sums[0] / count + shift[0], variance.sqrt(), flat)


def _unless_overflowed(mean: Tensor, std: Tensor, flat: Tensor) -> Tensor:
    """Sums turn Inf into NaN, which would send the user looking for the wrong fault."""
    return torch.stack([vector_norm(flat, math.inf).where(mean.isnan(), mean), std])


def fetch(pending: Sequence[Pending]) -> list[Pair]:
    """Plain numbers, with one transfer for all that are still on a device."""
    waiting = [item for item in pending if isinstance(item, Tensor)]
    arrived = iter(torch.stack([t.to(waiting[0].device) for t in waiting]).tolist() if waiting else ())
    return [tuple(next(arrived)) if isinstance(item, Tensor) else item for item in pending]


def _squares(rows: Tensor) -> float:
    return vector_norm(rows if rows.numel() <= _ONE_ROW else vector_norm(rows, 2, 1)).item() ** 2


def in_range(squares: float, count: int) -> bool:
    return 1e-30 * count < squares < 1e37


def _flat(tensor: Tensor) -> Tensor:
    """The values in memory order, which needs no copy for a transposed or channels-last tensor."""
    if not tensor.is_contiguous():
        tensor = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True)).contiguous()
    return tensor.view(-1)


def _float32_rows(tensor: Tensor, at_a_time: int) -> Iterable[Tensor]:
    """The values in matrices with short rows: one float32 sum over millions of values loses four digits."""
    dense, count = tensor if tensor.is_contiguous() else _flat(tensor), tensor.numel()
    if count <= _ONE_ROW:
        parts: Iterable[Tensor] = (dense,)
    elif width := _row_width(count):
        parts = (dense.view(-1, width),) if count <= at_a_time else dense.view(-1, width).split(at_a_time // width)
    else:
        rows, rest = dense.view(-1).tensor_split([count - count % _ROW])
        parts = (*rows.view(-1, _ROW).split(at_a_time // _ROW), rest)
    return parts if tensor.dtype == torch.float32 else map(Tensor.float, parts)


@lru_cache(maxsize=1024)
def _row_width(count: int) -> int | None:
    """One that leaves no rest, which would cost more calls."""
    power = math.gcd(count, _ROW)
    return next((width for width in range(2 * _ROW, _ROW // 8, -power) if count % width == 0), None)
