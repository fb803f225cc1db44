"""Every command and format as a whole process, as a multiple of `python -c "import torch"`. Linux only.

python benchmarks/commands.py [WORD...]    only the rows whose label has one of these words
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CONFIGS = Path(__file__).resolve().parents[1] / "configs"
DEEP = """
model:
  layers: [{repeat: %d, layers: [{Linear: 64}, ReLU]}, {Linear: 10}]
input: {shape: [64]}
loss: cross_entropy
"""


def measured(*arguments):
    """The best of three runs: seconds, and peak memory in MiB."""
    runs = []
    for _ in range(3):
        began = time.perf_counter()
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        _, status, usage = os.wait4(subprocess.Popen([sys.executable, *arguments], **quiet).pid, 0)
        if os.waitstatus_to_exitcode(status) > 1:
            sys.exit(f"failed: {arguments}")
        runs.append((time.perf_counter() - began, usage.ru_maxrss / 1024))
    return min(runs)


def main():
    small, every = str(CONFIGS / "broken_tiny_weights.yaml"), sorted(map(str, CONFIGS.glob("*.yaml")))
    commands = {name: name.split() for name in ("--help", "suggest --activation tanh", "explain symmetry")}
    commands[f"run, {len(every)} specs"] = ["run", *every]
    for layers in (1000, 10_000):
        Path(f"{layers}.yaml").write_text(DEEP % (layers // 2))
    for size, spec in (("19 layers", small), ("1,000 layers", "1000.yaml"), ("10,000 layers", "10000.yaml")):
        for kind in ("text", "json", "junit", "github", "html"):
            commands[f"run --format {kind}, {size}"] = ["run", spec, "--format", kind]
        commands[f"fix, {size}"] = ["fix", spec, "-o", "fixed.yaml"]
        commands[f"compare, {size}"] = ["compare", spec, "--init", "zeros,xavier,he"]
    base, memory = measured("-c", "import torch")
    print(f"import torch: {base:.2f} s, {memory:.0f} MiB")
    for label, arguments in commands.items():
        if sys.argv[1:] and not any(word in label for word in sys.argv[1:]):
            continue
        seconds, memory = measured("-m", "initcheck", *arguments)
        print(f"{label}: {seconds / base:.2f} ({seconds:.2f} s, {memory:.0f} MiB)", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main()
