"""Measuring activations and their gradients as they pass, without keeping them.

On a CPU the cost is calls for a small tensor, and trips through memory for a large one. So a small one is copied,
and measured with others of its shape. A large one waits for the next op: if that is a batch norm, it has done the work
already. The figures of all norms are then worked out together.

On a GPU an activation's figures are taken in float32, and whether that was enough shows only after the pass.
"""

from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple
from weakref import ref

import numpy as np
import torch
from torch import Tensor

from initcheck import progress
from initcheck.probe import batch_norm, moments, samples
from initcheck.probe.backlog import Backlog

_SMALL = 10_000  # past this, NumPy's dot product may start threads of its own
_ONES = np.ones(_SMALL, np.float32)
_FITS_FLOAT32 = (torch.float32, torch.bfloat16, torch.float16)


@dataclass(slots=True)
class Reading:
    """The measurements of one tensor. Layers that merely pass it on share them."""

    name: str
    grid: samples.Sample = field(init=False)
    mean_and_std: moments.Pending = (np.nan, np.nan)
    awaits_gradient: bool = False
    grad_norm: moments.Pending | None = None
    grad_values: samples.Sample | None = None


type _Copy = tuple[Reading, Tensor]


class _Waiting(NamedTuple):
    reading: Reading
    tensor: Tensor
    version: int


@dataclass(slots=True)
class _Normed:
    saved: batch_norm.Saved
    version: int  # of its input
    output: ref[Tensor]
    before: Reading | None
    after: Reading | None = None

    def awaits(self, tensor: Tensor) -> bool:
        return self.after is None and self.output() is tensor and tensor._version == 0


class _Seen(NamedTuple):
    reading: Reading
    tensor: ref[Tensor]
    version: int


class Meter:
    def __init__(self, batch: int, *, waits: bool = False, hurries: bool = False) -> None:
        """One that `waits` for norms or `hurries` on a GPU may miss a figure, which takes another pass without."""
        self.batch, self._waits, self._hurries = batch, waits, hurries
        self.missed = False
        self._hurried: list[tuple[Reading, moments.Hurried]] = []
        self._waiting: _Waiting | None = None
        self._normed: list[_Normed] = []
        self._last_gradient: _Seen | None = None
        self._grids, self._gradients = samples.Shelf(), samples.Shelf()  # only the second outlives the pass
        self._small = Backlog(partial(_read_small, self._grids))
        self._small_gradients = Backlog(partial(_read_small_gradients, self._gradients))

    def read(self, name: str, tensor: Tensor, values: Tensor, unit_axis: int) -> Reading:
        """`values` is `moments.real(tensor)`. The figures are complete after `collect`."""
        reading = Reading(name)
        if _is_small(values):
            self._small.add((values.shape, self.batch, unit_axis), (reading, values.clone()), values.numel())
            return reading
        reading.grid = self._grids.keep(samples.grid(values, self.batch, unit_axis))
        if self._normed and self._normed[-1].awaits(tensor):
            self._normed[-1].after = reading
        elif self._waits and tensor.requires_grad and batch_norm.could_measure(tensor):
            self.catch_up()
            self._waiting = _Waiting(reading, tensor, tensor._version)
        elif self._hurries and moments.stays_on_device(values) and values.numel() > 1:
            self._hurried.append((reading, moments.hurried(values)))
        else:
            reading.mean_and_std = moments.mean_and_std(values)
        return reading

    def through_batch_norm(self, source: Tensor, output: Tensor, options: dict) -> None:
        if self._waits and (saved := batch_norm.saved_by(source, output, options)):
            before = None
            if self._waiting and self._waiting.tensor is source and self._waiting.version == source._version:
                before, self._waiting = self._waiting.reading, None
            self._normed.append(_Normed(saved, source._version, ref(output), before))
        self.catch_up()

    def catch_up(self) -> None:
        """Call it before any op that might change an activation."""
        if self._waiting:
            (reading, tensor, version), self._waiting = self._waiting, None
            self.missed |= tensor._version != version  # code that the tracer cannot see overwrote it
            reading.mean_and_std = moments.mean_and_std(tensor.detach())

    def settle(self) -> None:
        """Call it before any op that changes a parameter, and after the forward pass."""
        self.catch_up()
        normed, self._normed = self._normed, []
        figures = batch_norm.moments_around([norm.saved for norm in normed]) if normed else []
        for norm, (before, after) in zip(normed, figures, strict=True):
            self.missed |= norm.saved.source._version != norm.version
            if norm.before:
                norm.before.mean_and_std = before or moments.mean_and_std(norm.saved.source.detach())
            if norm.after:
                norm.after.mean_and_std = after or moments.mean_and_std(norm.saved.output_again())

    def collect(self) -> None:
        """Call it last. It waits for the device."""
        self._small.work_off()
        self._small_gradients.work_off()
        arrived = map(float, samples.arrays([part for _, taken in self._hurried for part in taken.parts]))
        for reading, taken in self._hurried:
            pair = taken.finish(next(arrived), next(arrived))
            self.missed |= pair is None
            reading.mean_and_std = pair or reading.mean_and_std

    def read_gradient(self, reading: Reading, gradient: Tensor | None) -> None:
        if gradient is None:  # an unused output of an op with several
            return
        progress.update("backward pass, at", reading.name)
        last = self._last_gradient
        if last and last.tensor() is gradient and last.version == gradient._version:  # a sum hands its own on
            reading.grad_norm, reading.grad_values = last.reading.grad_norm, last.reading.grad_values
            return
        values = moments.real(gradient)
        if _is_small(values):
            self._small_gradients.add(values.shape, (reading, values.clone()), values.numel())
        else:
            reading.grad_norm, reading.grad_values = moments.norm(values), self._gradients.keep(samples.scatter(values))
            self._last_gradient = _Seen(reading, ref(gradient), gradient._version)


def _is_small(values: Tensor) -> bool:
    return values.numel() <= _SMALL and values.is_cpu and values.dtype in _FITS_FLOAT32 and type(values) is Tensor


def _read_small(shelf: samples.Shelf, key: tuple[torch.Size, int, int], waiting: list[_Copy]) -> None:
    rows = _stacked(waiting)
    totals, squares = np.vecdot(rows, _ONES[: rows.shape[1]]).tolist(), np.vecdot(rows, rows).tolist()
    grids = shelf.take(rows, samples.grid_places(*key))
    for (reading, values), total, square, grid in zip(waiting, totals, squares, grids, strict=True):
        reading.grid = grid
        reading.mean_and_std = moments.from_sums(total, square, rows.shape[1]) or moments.careful(values)


def _read_small_gradients(shelf: samples.Shelf, _: torch.Size, waiting: list[_Copy]) -> None:
    rows = _stacked(waiting)
    drawn = shelf.take(rows, samples.scattered_places(rows.shape[1], samples.KEPT))
    for (reading, values), square, sample in zip(waiting, np.vecdot(rows, rows).tolist(), drawn, strict=True):
        reading.grad_norm, reading.grad_values = moments.from_squares(square, values), sample


def _stacked(waiting: list[_Copy]) -> np.ndarray:
    with torch.autocast("cpu", enabled=False):  # which refuses to stack the other half dtype
        return torch.stack([values for _, values in waiting]).float().numpy().reshape(len(waiting), -1)
