"""One check from end to end: probe, judge, report. The CLI and the Python API both come through here."""

import gc
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from initcheck import progress
from initcheck.errors import InitcheckError
from initcheck.findings import check_ignores, judge
from initcheck.probe import materialized, probe
from initcheck.probe.silenced import against_silence, large_layers
from initcheck.probe.steps import take_steps
from initcheck.probe.task import Task
from initcheck.record import Baseline, Build
from initcheck.report.report import Report
from initcheck.settings import Ignore, Thresholds
from initcheck.structure import Structure


@dataclass(frozen=True)
class Case:
    """A model, what to run it on, and how to judge it."""

    model: nn.Module
    task: Task
    build: Build
    name: str | None = None
    thresholds: Thresholds = field(default_factory=Thresholds)
    ignores: Sequence[Ignore] = ()
    optimizer: Mapping[str, Any] = field(default_factory=dict)


def examine(case: Case, *, steps: int = 0, baseline: Baseline | None = None) -> Report:
    check_ignores(case.ignores)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=r"You are trying to `self\.log")  # Lightning, with no trainer
        with _collector_paused():
            record = probe(case.model, case.task, case.build)
        task = case.task.redrawn(record.redrawn)
        if large := large_layers(structure := Structure(record)):
            silenced = against_silence(structure, large, materialized(case.model, task), task)
            record = replace(record, loss=record.loss._replace(silenced=silenced))
        if steps and not record.start.cut_short:
            record = replace(record, steps=take_steps(materialized(case.model, task), task, steps, case.optimizer))
    if baseline:
        names = {stored.name for stored in baseline.parameters}
        if names and record.parameters and names.isdisjoint(record.parameters):
            raise InitcheckError(f"the baseline {baseline.file} is of another model: no parameter has the same name")
        record = replace(record, baseline=baseline)
    progress.update("applying the rules")
    structure = structure if structure.record is record else Structure(record)
    findings, skipped = judge(structure, case.thresholds, case.ignores)
    return Report(case.name, findings, skipped, None, structure, case.thresholds)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """A probe makes many small objects that all stay alive, and each full collection walks all of torch."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
