"""Draws the README's picture from the real terminal output. Run by `make docs`."""

import io
import re
import subprocess
import sys
from pathlib import Path

from rich.console import Console
from rich.text import Text

ARGUMENTS = ["run", "configs/broken_dead_relu.yaml"]
command = [sys.executable, "-m", "initcheck", *ARGUMENTS, "--color", "always"]
console = Console(record=True, width=80, file=io.StringIO())
console.print(Text.from_ansi(subprocess.run(command, stdout=subprocess.PIPE, text=True).stdout + " "))
picture = console.export_svg(title=f"initcheck {' '.join(ARGUMENTS)}", unique_id="report")
# Without its web fonts the picture needs nothing from elsewhere.
Path("docs/report.svg").write_text(re.sub(r"@font-face \{.*?\}\s*", "", picture, flags=re.DOTALL), encoding="utf-8")
