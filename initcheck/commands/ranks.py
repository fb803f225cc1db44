"""`initcheck run` under torchrun: one report, and one exit code on every rank.

A rank that fails leaves the others waiting in a collective. So the check runs in a thread, while the
main thread watches the rendezvous store for an error from any rank.
"""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NoReturn

import torch
import torch.distributed as dist

from initcheck.commands import output
from initcheck.commands.run import Checks, Display, check_target, present
from initcheck.commands.session import Session
from initcheck.errors import InitcheckError, describe
from initcheck.report.lines import error_lines
from initcheck.report.report import Report


def run_on_ranks(targets: Sequence[str], session: Session, checks: Checks, display: Display) -> NoReturn:
    if len(targets) > 1 or checks.write_spec:
        raise InitcheckError("under torchrun, give one spec and no --write-spec")
    display.check([checks.baseline, *session.files(targets[0])])
    shared, rank, size = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(f"initcheck{os.environ.get('TORCHELASTIC_RESTART_COUNT', '')}", shared)
    device = f"cuda:{os.environ['LOCAL_RANK']}" if session.device == "cuda" else session.device
    on_gpu = device.startswith("cuda") and torch.cuda.is_available()
    dist.init_process_group(
        "nccl" if on_gpu else "gloo", store=dist.PrefixStore("group", store), rank=rank, world_size=size
    )
    session = replace(session, device=device, sharded=True, shows_progress=rank == 0)
    stdout, reports = sys.stdout, []

    def work() -> None:
        if on_gpu and (torch.device(device).index or 0) < torch.cuda.device_count():
            torch.cuda.set_device(device)
        reports.append(check_target(targets[0], session, checks))
        if reports[0].error is not None:
            store.compare_set("error", "", f"rank {rank}: {reports[0].error}")
        store.add("done", 1)

    threading.Thread(target=work, daemon=True).start()
    _wait(lambda: store.add("done", 0) == size or store.check(["error"]))
    if rank == 0:
        sys.stdout = stdout  # the worker may be stuck with it redirected
        failed = store.check(["error"])
        try:
            code = present(
                [Report(targets[0], error=store.get("error").decode()) if failed else reports[0]], 1, display
            )
        except Exception as error:
            output.show(error_lines(describe(error)), error=True)
            code = 2
        store.set("code", str(code))
    _wait(lambda: store.check(["code"]))
    code = int(store.get("code"))
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # torchrun ends the others once one rank exits with a failure
    store.add("ready", 1)
    if rank == 0:  # it may host the store, so it leaves last
        _wait(lambda: store.add("gone", 0) == size - 1)
    else:
        _wait(lambda: store.add("ready", 0) == size)
        store.add("gone", 1)
    sys.stderr.flush()
    os._exit(code)


def _wait(condition: Callable[[], bool]) -> None:
    while not condition():
        time.sleep(0.02)
