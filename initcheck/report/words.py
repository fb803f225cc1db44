"""Wording that several formats share."""

import math
import re
from collections.abc import Sequence

# Control characters, line and direction overrides, and what XML and UTF-8 cannot hold.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """One line, with nothing that a terminal, an XML parser or a CI log would act on."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text).replace("##[", "##\\[")


def figure(value: float | None) -> str:
    """At most 8 characters."""
    if value is None:
        return "-"
    if value == 0 or not math.isfinite(value):
        return f"{value:.0f}"
    size = abs(value)
    if 0.01 <= size < 1000:
        return f"{value:.{3 if size < 1 else 2 if size < 100 else 0}f}"
    return f"{value:.1e}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def some(names: Sequence[str], most: int = 4) -> str:
    if len(names) <= most:
        return ", ".join(names)
    return f"{', '.join(names[: most - 1])}, ... {names[-1]} ({len(names)} places)"


def size(count: int) -> str:
    for unit, suffix in ((10**9, "B"), (10**6, "M"), (10**3, "k")):
        if count >= unit:
            return f"{count / unit:.3g}{suffix}"
    return str(count)
