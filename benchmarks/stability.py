"""Does the verdict depend on the seed, and does a baseline stay quiet when only the seed changes?

python benchmarks/stability.py [SET...]
"""

import json
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from cases import built, cases, tally

from initcheck.baseline import read_baseline
from initcheck.examine import examine
from initcheck.findings import judge
from initcheck.structure import Structure

SEEDS = range(5)


def report_of(case, seed):
    with built(case, seed) as subject:
        return examine(subject)


def drifts(report, stored):
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "baseline.json")
        file.write_text(json.dumps(stored.to_dict()))
        record = replace(report.structure.record, baseline=read_baseline(file, None))
    findings = judge(Structure(record), report.thresholds).findings
    return any(finding.rule == "baseline-drift" for finding in findings)


def main(sets):
    steady, quiet, flagged = {}, {}, {}
    for case in cases(*sets):
        reports = [report_of(case, seed) for seed in SEEDS]
        steady[case["id"]] = len({report.verdict == "fail" for report in reports}) == 1
        if case["expect"] == "ok":
            quiet |= {f"{case['id']} seed {seed}": not drifts(reports[seed], reports[0]) for seed in SEEDS[1:]}
        elif case["set"] == "regression":
            twin = next(other for other in cases("regression") if other["id"] == case["twin"])
            flagged |= {f"{case['id']} seed {seed}": drifts(reports[seed], report_of(twin, 0)) for seed in SEEDS}
    tally("cases that fail on all of seeds 0 to 4 or on none", steady)
    tally("healthy runs that are quiet against seed 0's baseline", quiet)
    tally("regressions that a baseline flags", flagged)


if __name__ == "__main__":
    main(sys.argv[1:] or ("trained", "published", "reported", "damaged", "regression", "wild"))
