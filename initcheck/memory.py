"""Keeping memory low, and turning a shortage into an error before the kernel kills the process."""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from initcheck.errors import InitcheckError, out_of_memory

GIB = 2**30
_ASSUMED = 256 * GIB  # where the system does not say
_TRIM_EVERY = GIB // 8
_M_MMAP_THRESHOLD = -3
_released = 0


def available() -> int:
    """Bytes that this process can still use."""
    if sys.platform != "linux":
        return _ASSUMED
    system = _table("/proc/meminfo")
    free = (system["MemAvailable"] + system["SwapFree"]) * 1024
    with suppress(OSError, ValueError):  # no container limit
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        free = min(free, limit - _table("/sys/fs/cgroup/memory.stat")["anon"])
    return free


def require(needed: float, free: int, what: str) -> None:
    if needed > free:
        raise InitcheckError(out_of_memory(f"{what} need {needed / GIB:,.1f} GiB and {free / GIB:.1f} GiB are free"))


@contextmanager
def capped() -> Iterator[None]:
    """Allocations beyond the free memory raise. The limit is process-wide, so only the CLI sets it."""
    if sys.platform != "linux":
        yield
        return
    import resource

    before = resource.getrlimit(resource.RLIMIT_DATA)
    share = available() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))  # torchrun's ranks on this machine
    cap = _table("/proc/self/status")["VmData"] * 1024 + share
    if before[0] == resource.RLIM_INFINITY or cap < before[0]:
        resource.setrlimit(resource.RLIMIT_DATA, (cap, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


def released(size: int) -> None:
    """Counts bytes that were freed, and hands them back now and then.

    glibc keeps freed blocks that lie between live ones, and the probe's small results land in just those gaps.
    """
    global _released
    _released += size
    if _released > _TRIM_EVERY:
        _call_glibc("malloc_trim", 0)
        _released = 0


def hand_back_at_once() -> None:
    """Every large block, when it is freed. Otherwise the weights that FSDP gathers in turn add up to the model.

    It holds for the rest of the process, so only the CLI asks for it, before it imports torch.
    """
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # each block is then mapped anew, at less cost in huge pages
    _call_glibc("mallopt", _M_MMAP_THRESHOLD, 1 << 17)


def _call_glibc(name: str, *arguments: int) -> None:
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), name):
        getattr(libc, name)(*arguments)


def _table(path: str) -> dict[str, int]:
    rows = (line.split() for line in Path(path).read_text().splitlines())
    return {row[0].rstrip(":"): int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}
