"""`initcheck run` under torchrun: one report for each spec, and one exit code on every rank.

A rank that fails leaves the others waiting in a collective. So the checks run in a thread, while the
main thread of rank 0 watches the rendezvous store for an error from any rank, and says what comes next.
"""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from queue import SimpleQueue
from typing import NoReturn

import torch
import torch.distributed as dist

from initcheck.commands import output
from initcheck.commands.run import Checks, Display, check_target, present
from initcheck.commands.session import Session
from initcheck.errors import InitcheckError, describe
from initcheck.report.lines import error_lines
from initcheck.report.report import Report

_GRACE = 10.0  # seconds for the other ranks to hit the same error


def run_on_ranks(targets: Sequence[str], session: Session, checks: Checks, display: Display) -> NoReturn:
    if checks.write_spec:
        raise InitcheckError("--write-spec does not work under torchrun")
    display.check([checks.baseline, *(file for target in targets for file in session.files(target))])
    ranks = _Ranks(session, checks)
    if ranks.rank:
        ranks.follow(targets)
    else:
        try:
            code = present(ranks.lead(targets), len(targets), replace(display, flags=session.as_flags()))
        except Exception as error:
            output.show(error_lines(describe(error)), error=True)
            code = 2
        ranks.store.set("code", str(code))
    ranks.leave()


class _Ranks:
    def __init__(self, session: Session, checks: Checks) -> None:
        shared, self.rank, self.size = next(dist.rendezvous("env://"))
        self.store = dist.PrefixStore(f"initcheck{os.environ.get('TORCHELASTIC_RESTART_COUNT', '')}", shared)
        device = f"cuda:{os.environ['LOCAL_RANK']}" if session.device == "cuda" else session.device
        self.on_gpu = device.startswith("cuda") and torch.cuda.is_available()
        backend, store = "nccl" if self.on_gpu else "gloo", dist.PrefixStore("group", self.store)
        dist.init_process_group(backend, store=store, rank=self.rank, world_size=self.size)
        self.session, self.checks = replace(session, device=device, sharded=True, shows_progress=not self.rank), checks
        self.latest: Report | None = None
        self._turns: SimpleQueue[tuple[int, str]] = SimpleQueue()
        threading.Thread(target=self._work, daemon=True).start()

    def lead(self, targets: Sequence[str]) -> Iterator[Report]:
        stdout, stopped_by = sys.stdout, None
        for turn, target in enumerate(targets):
            if stopped_by:
                yield Report(target, error=f"not checked, since {stopped_by} left the ranks out of step")
                continue
            self.store.set(f"go {turn}", "")
            self._turns.put((turn, target))
            error, in_step = self._outcome(turn, _GRACE if turn + 1 < len(targets) else 0)
            sys.stdout = stdout  # the worker may be stuck with it redirected
            stopped_by = None if in_step else target
            yield self.latest if self.latest and error is None else Report(target, error=error)

    def follow(self, targets: Sequence[str]) -> None:
        for turn, target in enumerate(targets):
            self._await(f"go {turn}", "code")
            if self.store.check(["code"]):
                return
            self._turns.put((turn, target))

    def leave(self) -> NoReturn:
        store = self.store
        self._await("code")
        code = int(store.get("code"))
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # torchrun ends the others once one rank exits with a failure
        store.add("ready", 1)
        if self.rank == 0:  # it may host the store, so it leaves last
            _wait(lambda: store.add("gone", 0) == self.size - 1)
        else:
            _wait(lambda: store.add("ready", 0) == self.size)
            store.add("gone", 1)
        sys.stderr.flush()
        os._exit(code)

    def _work(self) -> None:
        """One thread does every check: torch may crash once the first thread to use a DTensor has ended."""
        while True:
            turn, target = self._turns.get()
            if self.on_gpu and (torch.device(self.session.device).index or 0) < torch.cuda.device_count():
                torch.cuda.set_device(self.session.device)
            self.latest = report = check_target(target, self.session, self.checks)
            if report.error is not None:
                self.store.compare_set(f"error {turn}", "", f"rank {self.rank}: {report.error}")
            self.store.set(f"done {turn} {self.rank}", repr(report.error))

    def _outcome(self, turn: int, grace: float) -> tuple[str | None, bool]:
        """The first error of any rank, and whether all ranks ended alike, with no collective left open."""
        store, error, done = self.store, f"error {turn}", [f"done {turn} {rank}" for rank in range(self.size)]
        _wait(lambda: store.check(done) or store.check([error]))
        deadline = time.monotonic() + grace
        _wait(lambda: store.check(done) or time.monotonic() > deadline)
        in_step = store.check(done) and len(set(map(store.get, done))) == 1
        return store.get(error).decode() if store.check([error]) else None, in_step

    def _await(self, *either: str) -> None:
        _wait(lambda: any(self.store.check([key]) for key in either))


def _wait(condition: Callable[[], bool]) -> None:
    while not condition():
        time.sleep(0.02)
