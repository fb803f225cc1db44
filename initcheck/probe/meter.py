"""Measuring activations and their gradients as they pass, without keeping them.

A large tensor is reduced at once. For a small one the calls cost more than the arithmetic, so it is
kept, and a few dozen are reduced together.
"""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from initcheck import progress
from initcheck.probe import moments, samples

_SMALL = 1 << 14
_WAITING = 64


@dataclass(slots=True)
class Reading:
    """The measurements of one tensor. Layers that merely pass it on share them."""

    name: str
    mean_and_std: moments.Pending = (np.nan, np.nan)
    grid: Tensor = None  # type: ignore[assignment]
    grad_norm: moments.Pending | None = None
    grad_values: Tensor | None = None


class Meter:
    def __init__(self, batch: int) -> None:
        self.batch = batch
        self._count = 0
        # By shape, dtype, device and unit axis; None in place of the axis marks gradients.
        self._waiting: dict[tuple, list[tuple[Reading, Tensor]]] = defaultdict(list)

    def read(self, name: str, values: Tensor, unit_axis: int) -> Reading:
        reading = Reading(name)
        if values.numel() <= _SMALL:
            self._wait(reading, values.clone(), unit_axis)  # a later op may overwrite it
        else:
            reading.mean_and_std = moments.mean_and_std(values)
            reading.grid = samples.grid(values, self.batch, unit_axis)
        return reading

    def read_gradient(self, reading: Reading, gradient: Tensor | None) -> None:
        if gradient is None:  # an unused output of an op with several
            return
        progress.update("backward pass, at", reading.name)
        gradient = moments.real(gradient)
        if gradient.numel() <= _SMALL:
            # Autograd adds in place only into gradients that nobody holds. A view would hold its whole base.
            self._wait(reading, gradient if gradient._base is None else gradient.clone(), None)
        else:
            reading.grad_norm, reading.grad_values = moments.norm(gradient), samples.scatter(gradient)

    def flush(self) -> None:
        for (shape, _, device, unit_axis), group in self._waiting.items():
            readings = [reading for reading, _ in group]
            rows = torch.stack([values for _, values in group]).reshape(len(group), -1)
            if unit_axis is None:
                kept = rows.index_select(1, samples.scattered_places(rows.shape[1], samples.KEPT, device))
                for reading, norm, values in zip(readings, moments.row_norms(rows), kept, strict=True):
                    reading.grad_norm, reading.grad_values = norm, values
            else:
                places, layout = samples.grid_places(shape, self.batch, unit_axis, device)
                grids = rows.gather(1, places.expand(len(rows), -1)).view(-1, *layout)
                for reading, pair, grid in zip(readings, moments.row_means_and_stds(rows), grids, strict=True):
                    reading.mean_and_std, reading.grid = pair, grid
        self._waiting.clear()
        self._count = 0

    def _wait(self, reading: Reading, values: Tensor, unit_axis: int | None) -> None:
        self._waiting[values.shape, values.dtype, values.device, unit_axis].append((reading, values))
        self._count += 1
        if self._count >= _WAITING:
            self.flush()
