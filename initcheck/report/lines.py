"""Styled lines for a terminal. Users' text goes in as text, never as markup."""

import textwrap
from collections.abc import Iterable, Sequence

from rich.text import Text

from initcheck.report.words import printable

WIDTH = 80
STYLES = {"pass": "bold green", "warn": "bold yellow", "fail": "bold red", "error": "bold red", "note": "dim"}


def plain(lines: Iterable[Text]) -> str:
    return "\n".join(line.plain.rstrip() for line in lines)


def labelled(
    label: str, text: str, *, style: str = "dim", indent: int = 2, width: int = 7, body: str = ""
) -> list[Text]:
    """`text` wrapped beside a label."""
    room = WIDTH - indent - width
    parts = textwrap.wrap(printable(text), room, break_on_hyphens=False) or [""]
    margin = " " * indent
    lines = [Text.assemble(margin, (label, style), " " * (width - len(label)), (parts[0], body))]
    return lines + [Text.assemble(margin, " " * width, (inert(part), body)) for part in parts[1:]]


def paragraph(text: str, style: str = "", indent: int = 0) -> list[Text]:
    parts = textwrap.wrap(printable(text), WIDTH - indent, break_on_hyphens=False)
    return [Text(" " * indent + inert(part), style) for part in parts]


def error_lines(message: str) -> list[Text]:
    """Not wrapped, so that a path or a name in it can be searched for."""
    return [Text.assemble(("ERROR", STYLES["error"]), " ", printable(" ".join(message.split("\n"))))]


def fitted(name: str, width: int) -> str:
    """Padded, or cut in front: the end of a layer's name says most."""
    name = inert(printable(name))
    return name.ljust(width) if len(name) <= width else ".." + name[2 - width :]


def table(header: Sequence[str], rows: Iterable[Sequence[str]], widths: Sequence[int]) -> list[Text]:
    def line(cells: Sequence[str], style: str = "") -> Text:
        parts = [(fitted(cell, width) + " ", STYLES.get(cell, "")) for cell, width in zip(cells, widths, strict=True)]
        text = Text.assemble(*parts, style=style)
        text.rstrip()
        return text

    return [line(header, "bold"), *map(line, rows)]


def inert(start_of_line: str) -> str:
    """GitHub Actions runs a log line that starts with two colons."""
    return f"\\{start_of_line}" if start_of_line.lstrip().startswith("::") else start_of_line
