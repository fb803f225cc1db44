"""What initcheck is doing now, and a display of it on stderr for long work."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

lazy from rich.console import Console
lazy from rich.live import Live
lazy from rich.text import Text

lazy from initcheck.report.words import printable

_QUIET_SECONDS = 3.0
_LOG_SECONDS = 10.0
_doing: tuple[str, str] = ("starting", "")


def update(stage: str, detail: str = "") -> None:
    """Cheap enough to call for every layer."""
    global _doing
    _doing = (stage, detail)


@contextmanager
def shown(title: str) -> Iterator[None]:
    """A live line on a terminal, a line every few seconds in a log, and nothing for quick work."""
    done = threading.Event()
    thread = threading.Thread(target=_show, args=(title, done), daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _show(title: str, done: threading.Event) -> None:
    began, console = time.monotonic(), Console(stderr=True)

    def line() -> Text:
        doing = " ".join(_doing).strip()
        return Text(printable(f"[{time.monotonic() - began:.0f}s] {title}: {doing}"), "dim", no_wrap=True)

    if done.wait(0.5 if console.is_interactive else _QUIET_SECONDS):
        return
    if console.is_interactive:
        with Live(console=console, get_renderable=line, transient=True, redirect_stdout=False):
            done.wait()
        return
    while True:
        console.print(line(), soft_wrap=True)
        if done.wait(_LOG_SECONDS):
            return
