"""The labelled cases, as the benchmarks use them."""

import json
import sys
import warnings
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

import torch

from initcheck.spec.build import build
from initcheck.spec.imports import user_code
from initcheck.spec.load import Source
from initcheck.spec.schema import Spec

HOME = Path(__file__).resolve().with_name("corpus")
sys.path.insert(0, str(HOME))
warnings.simplefilter("ignore")


def cases(*sets, expect=None):
    every = map(json.loads, (HOME / "cases.jsonl").read_text().splitlines())
    return [case for case in every if case["set"] in sets and expect in (None, case["expect"])]


@contextmanager
def built(case, seed=0, device="cpu"):
    data = {**case["spec"], "seed": seed}
    source = Source(case["id"], Spec.model_validate(data), data, HOME / "cases.jsonl")
    with user_code(source), redirect_stdout(sys.stderr):
        yield build(source, torch.device(device)).case


def tally(measure, held):
    """`held` maps a case's id to whether the measure holds for it."""
    print(f"{measure}: {sum(held.values())}/{len(held)}", flush=True)
    for name in [name for name, ok in held.items() if not ok][:15]:
        print(f"    missed {name}", flush=True)
