"""Loading and building one target of a command, with its flags applied."""

import gc
import sys
import traceback
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from initcheck import memory, progress
from initcheck.errors import InitcheckError, describe
from initcheck.report.report import Report
from initcheck.spec.imports import user_code
from initcheck.spec.load import Source, load
from initcheck.spec.yaml_text import inline
lazy from initcheck.spec.build import Built, build, find_device
lazy from initcheck.spec.gathered import GatheredOnUse


@dataclass(frozen=True)
class Session:
    changes: Mapping[str, Any] = field(default_factory=dict)  # spec values by dotted key
    device: str = "cpu"
    verbose: bool = False
    sharded: bool = False
    shows_progress: bool = True

    def load(self, target: str) -> Source:
        return load(target, self.changes)

    def as_flags(self) -> tuple[str, ...]:
        return tuple(part for key, value in self.changes.items() for part in ("--set", f"{key}={inline(value)}"))

    def files(self, target: str) -> list[Path]:
        """The files that a target reads, as far as its spec says."""
        try:
            return [Path(target), *self.load(target).files()]
        except InitcheckError:
            return [Path(target)]

    @contextmanager
    def built(self, source: Source) -> Iterator[Built]:
        """While it is open, what the model prints goes to stderr."""
        shown = progress.shown(source.name) if self.shows_progress else nullcontext()
        with redirect_stdout(sys.stderr), shown, warnings.catch_warnings():
            progress.update("importing torch")
            if not self.verbose:
                warnings.simplefilter("ignore")
            device = find_device(self.device)
            with user_code(source):
                built = build(source, device, sharded=self.sharded)
                capped = memory.capped() if device.type == "cpu" else nullcontext()
                with capped, GatheredOnUse() if self.sharded else nullcontext(), _about_a_guess(source):
                    yield built

    def failure(self, target: str, error: BaseException) -> Report:
        if self.verbose:
            traceback.print_exception(error)
        unforeseen = "" if isinstance(error, InitcheckError) or self.verbose else " (--verbose shows where)"
        return Report(target, error=describe(error) + unforeseen)


@contextmanager
def _about_a_guess(source: Source) -> Iterator[None]:
    """When the model raises on an input that its library only hinted at."""
    try:
        yield
    except InitcheckError as error:
        if source.spec.is_fed or error.__cause__ is None:
            raise
        hint = "The input was guessed from the model's config. For another, give `input`, `inputs` or `data`."
        raise InitcheckError(f"{error}\n{hint}") from error


def release(report: Report) -> None:
    """Frees a large model now. Its hooks may form cycles, and a collection costs more than a small model does."""
    record = report.structure.record if report.structure else None
    if record is None or sum(parameter.size for parameter in record.parameters.values()) > 2**24:
        gc.collect()
