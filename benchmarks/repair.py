"""Does a start learn after `fix`, does `fix` ever do harm, and what does it cost?

python benchmarks/repair.py [broken] [healthy] [published] [cost]
"""

import sys
import time
from statistics import median

import torch
from cases import built, cases, tally
from torch import nn

import initcheck
from initcheck.repair import repair

RANK = {"pass": 0, "warn": 1, "fail": 2}


def learning(expect):
    from train import learns

    learned, passed = {}, {}
    for case in cases("trained", expect=expect):
        with built(case) as subject:
            recipe = repair(subject)
        passed[case["id"]] = recipe.after.verdict != "fail"
        learned[case["id"]] = learns(subject.model)
    label = "broken" if expect == "fail" else "healthy"
    tally(f"{label} starts that no longer fail", passed)
    tally(f"{label} starts that learn after fix", learned)


def published():
    no_worse, clean = {}, {}
    for case in cases("published"):
        with built(case) as subject:
            recipe = repair(subject)
        no_worse[case["id"]] = RANK[recipe.after.verdict] <= RANK[recipe.before.verdict]
        clean[case["id"]] = recipe.after.verdict == "pass"
    tally("published models with no worse a verdict", no_worse)
    tally("published models with no warning after fix", clean)


def cost():
    def seconds(function, depth, activation):
        layers = [part for _ in range(depth) for part in (nn.Linear(256, 256), activation())]
        model, inputs = nn.Sequential(*layers, nn.Linear(256, 10)), torch.randn(64, 256)
        began = time.perf_counter()
        function(model, inputs, loss="cross_entropy")
        return time.perf_counter() - began

    for activation in (nn.ReLU, nn.GELU, nn.Tanh, nn.Sigmoid):
        for depth in (8, 100, 1000):
            ratios = [
                seconds(initcheck.fix, depth, activation) / seconds(initcheck.check, depth, activation)
                for _ in range(3)
            ]
            print(f"fix over check, {depth} layers of {activation.__name__}: {median(ratios):.1f}", flush=True)


PARTS = {"broken": lambda: learning("fail"), "healthy": lambda: learning("ok"), "published": published, "cost": cost}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
