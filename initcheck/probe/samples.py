"""Small samples of tensors, and the figures that may come from a sample."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from initcheck.record import Profile

SIZE = 4096
KEPT = 512  # values kept for a histogram
_IN_CACHE = 1 << 17  # values stacked at a time
_SHELF = 1 << 18  # values
UNBOUNDED = (-math.inf, math.inf)
type Sample = np.ndarray | Tensor


class Shelf:
    """Keeps samples side by side. Strewn among the activations, they stop freed memory from joining up again."""

    def __init__(self) -> None:
        self._free = np.empty(0, np.float32)

    def _room(self, shape: tuple[int, ...]) -> np.ndarray:
        if (count := math.prod(shape)) > len(self._free):
            self._free = np.empty(max(count, _SHELF), np.float32)
        room, self._free = self._free[:count], self._free[count:]
        return room.reshape(shape)

    def take(self, rows: np.ndarray, places: np.ndarray) -> np.ndarray:
        return rows.take(places, 1, out=self._room((len(rows), *places.shape)), mode="clip")

    def keep(self, sample: Tensor) -> Sample:
        if not sample.is_cpu or sample.dtype == torch.float64:
            return sample
        room = self._room(sample.shape)
        room[...] = _as_array(sample)
        return room


def grid(tensor: Tensor, batch: int, unit_axis: int) -> Tensor:
    """Values laid out as (samples, positions, units), from the same places in every sample."""
    return _take(tensor, grid_places, tensor.shape, batch, unit_axis)


def scatter(tensor: Tensor, size: int = KEPT) -> Tensor:
    return _take(tensor, scattered_places, tensor.numel(), size)


def _take(tensor: Tensor, choose: Callable[..., np.ndarray], *arguments: Hashable) -> Tensor:
    stream = torch.cuda.current_stream(tensor.device) if tensor.is_cuda else None
    places = _on_device(tensor.device, stream, choose, *arguments)
    return tensor.reshape(-1)[places] if tensor.is_mps else tensor.take(places)  # which MPS does not have


def _as_array(tensor: Tensor) -> np.ndarray:
    return (tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.float()).numpy()


def by_shape(tensors: Sequence[Sample]) -> Iterator[tuple[list[int], np.ndarray]]:
    """Tensors of one shape stacked into one array, so that each figure takes one call per shape."""
    on_device = any(isinstance(tensor, Tensor) and not tensor.is_cpu for tensor in tensors)
    local: Sequence = arrays(tensors) if on_device else tensors
    groups = defaultdict(list)
    for position, sample in enumerate(local):
        groups[sample.shape, sample.dtype].append(position)
    for (shape, _), group in groups.items():
        step = max(1, _IN_CACHE // max(math.prod(shape), 1))
        for positions in (group[start : start + step] for start in range(0, len(group), step)):
            parts = [local[position] for position in positions]
            yield positions, _as_array(torch.stack(parts)) if isinstance(parts[0], Tensor) else np.array(parts)


def arrays(tensors: Sequence[Sample]) -> list[np.ndarray]:
    """Copies of those that are tensors, with one transfer for each device and dtype."""
    found: list = list(tensors)
    groups = defaultdict(list)
    for position, tensor in enumerate(tensors):
        if isinstance(tensor, Tensor):
            groups[tensor.device, tensor.dtype].append(position)
    for group in groups.values():
        parts = [found[position] for position in group]
        joined, start = _as_array(torch.cat([p if p.ndim == 1 else p.flatten() for p in parts]).cpu()), 0
        for position, part in zip(group, parts, strict=True):
            found[position] = joined[start : (start := start + part.numel())].reshape(part.shape)
    return found


def profiles(grids: Sequence[Sample], bounds: Sequence[tuple[float, float]]) -> list[Profile]:
    """`bounds` are the values at and beyond which each output counts as saturated."""
    found = {}
    for positions, values in by_shape(grids):
        with np.errstate(all="ignore"):
            columns = _figures(values, [bounds[position] for position in positions])
        flat = values.reshape(len(values), -1)
        drawn = flat.take(scattered_places(flat.shape[1], KEPT), 1)
        for position, figures, sample in zip(positions, np.array(columns).T.tolist(), drawn, strict=True):
            found[position] = Profile._make([*figures, sample])
    return [found[position] for position in range(len(grids))]


def unit_scaled(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row divided by a power of two near its peak, which is exact and keeps its powers in range."""
    squares = dots(rows, rows)
    if squares.min() > 1e-8 and squares.max() < 1e12:  # as nearly always
        return rows, np.ones(len(rows))
    peak = np.maximum(rows.max(1), -rows.min(1))
    scale = np.ldexp(np.ones_like(peak), np.frexp(peak)[1] - 1)
    return rows / scale[:, None], scale.astype(np.float64)


def skew_and_kurtosis(scaled: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    count = scaled.shape[1]
    centred = scaled - np.einsum("ij->i", scaled)[:, None] / count
    squares = centred * centred
    variance = np.einsum("ij->i", squares).astype(np.float64) / count
    varies = variance != 0
    skew = np.where(varies, dots(squares, centred) / count / variance**1.5, 0)
    return skew, np.where(varies, dots(squares, squares) / count / variance**2 - 3, 0)


def _figures(values: np.ndarray, bounds: list[tuple[float, float]]) -> list[np.ndarray]:
    count, *_, units = values.shape
    flat = values.reshape(count, -1)
    scaled, scale = unit_scaled(flat)
    zero = flat == 0
    saturated = [
        0.0 if (low, high) == UNBOUNDED else np.mean((row <= low) | (row >= high))
        for row, (low, high) in zip(flat, bounds, strict=True)
    ]
    zeros, dead = np.array([np.count_nonzero(row) for row in zero]) / flat.shape[1], np.zeros(count)
    some = zeros > 0
    dead[some] = zero.reshape(count, -1, units)[some].all(1).mean(1)
    laid_out = scaled.reshape(values.shape)
    return [
        *skew_and_kurtosis(scaled),
        zeros,
        np.array(saturated),
        dead,
        _spread(laid_out, 1) * scale,
        _spread(laid_out, 2) * scale,
    ]


def _spread(values: np.ndarray, axis: int) -> np.ndarray:
    """From differences between neighbours, which are exactly zero where values are equal."""
    if values.shape[axis] < 2:
        return np.full(len(values), np.nan)
    differences = np.diff(values, axis=axis).reshape(len(values), -1)
    return np.sqrt(dots(differences, differences) / (2 * differences.shape[1]))


def chi_square_limit(freedom: int, errors: float) -> float:
    """That many standard errors above chance, with room for the long tail of few degrees of freedom."""
    return freedom + errors * math.sqrt(2 * freedom) + errors**2 / 2


def dots(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return (left[:, None] @ right[:, :, None]).ravel()


@lru_cache(maxsize=256)
def scattered_places(count: int, size: int) -> np.ndarray:
    if count <= size:
        return np.arange(count)
    return np.sort(np.random.default_rng(0).choice(count, size, replace=False))


@lru_cache(maxsize=512)
def _on_device(
    device: torch.device, stream: Hashable, choose: Callable[..., np.ndarray], *arguments: Hashable
) -> Tensor:
    """Each stream gets a copy of its own, since another's may not have arrived yet."""
    return torch.from_numpy(choose(*arguments)).to(device, non_blocking=True)


@lru_cache(maxsize=256)
def grid_places(shape: tuple[int, ...], batch: int, unit_axis: int) -> np.ndarray:
    if len(shape) < 2:
        shape, unit_axis = (math.prod(shape), 1), 1
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    others = [(shape[axis], strides[axis]) for axis in range(len(shape)) if axis != unit_axis]
    holder = next((i for i, (size, _) in enumerate(others) if size == batch), 0)
    rows, row_stride = others.pop(holder)
    if rows > batch > 1 and rows % batch == 0:  # samples and positions share the axis
        others.append((rows // batch, row_stride))
        rows, row_stride = batch, row_stride * (rows // batch)
    sizes, steps = zip(*others, (1, 0), strict=True)
    positions, units = math.prod(sizes), shape[unit_axis]

    row_count = min(rows, 32 if positions == 1 else 8)
    position_count = min(positions, max(4, SIZE // (row_count * min(units, 64))))
    unit_count = min(units, SIZE // (row_count * position_count))
    row_count = min(rows, SIZE // (unit_count * position_count))

    coordinates = np.unravel_index(scattered_places(positions, position_count), sizes)
    offsets = np.array(steps) @ np.stack(coordinates)
    return (
        scattered_places(rows, row_count)[:, None, None] * row_stride
        + offsets[None, :, None]
        + scattered_places(units, unit_count)[None, None, :] * strides[unit_axis]
    )
