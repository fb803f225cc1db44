"""Peak memory of a whole process that checks a Llama in bfloat16 at 2 x 32 tokens. Linux only.

python benchmarks/memory.py 1.1b    beside a bare forward and backward pass
python benchmarks/memory.py 7b      the check alone: it needs 16 GiB, and a bare pass 26

Started by torchrun, it gives the peak of each rank of a sharded check.
"""

import json
import os
import subprocess
import sys
import time

KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SIZES = {"1.1b": (2048, 5632, 22, 32, 4), "7b": (4096, 11008, 32, 32, 32)}
BARE = """
import json, sys, torch, transformers
from initcheck.probe.half import WideProducts
config = transformers.LlamaConfig(**json.loads(sys.argv[1]))
model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
ids = torch.randint(32000, (2, 32))
with WideProducts():  # as in the check; on some CPUs the pass takes many minutes without it
    model(ids, labels=ids).loss.backward()
"""


def measured(label, *arguments):
    began = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen([sys.executable, *arguments]).pid, 0)
    peak, seconds = usage.ru_maxrss / 2**20, time.perf_counter() - began
    print(f"{label}: {peak:.2f} GiB, {seconds:.0f} s, exit {os.waitstatus_to_exitcode(status)}", flush=True)
    return peak


def main(size):
    config = json.dumps(dict(zip(KEYS, SIZES[size], strict=True)))
    flags = ("--set", f"model.args={config}", "--dtype", "bfloat16", "--batch", "2", "--quiet")
    ours = measured("initcheck", "-m", "initcheck", "run", "hf:llama", *flags)
    if size != "7b" and "RANK" not in os.environ:
        print(f"ratio: {ours / measured('bare pass', '-c', BARE, config):.0%}")


if __name__ == "__main__":
    main(sys.argv[1])
