"""Does a GPU give the CPU's verdicts and findings, for the same weights and batch?

python benchmarks/devices.py [SET...]
"""

import sys

import torch
from cases import built, cases, tally

from initcheck import InitcheckError
from initcheck.examine import examine


def report_on(device, case):
    try:
        with built(case, device=device) as subject:
            return examine(subject)
    except InitcheckError as error:  # a layer that is not registered stays on the CPU, and cannot run
        print(f"left out {case['id']}, on {device}: {str(error).splitlines()[-1]}")
        return None


def findings_of(report):
    return {(finding.rule, finding.severity) for finding in report.findings if finding.severity != "note"}


def main(sets):
    device = torch.accelerator.current_accelerator(check_available=True) or sys.exit("this needs a GPU")
    pairs = {case["id"]: (report_on("cpu", case), report_on(f"{device.type}:0", case)) for case in cases(*sets)}
    pairs = {name: pair for name, pair in pairs.items() if None not in pair}
    tally("the same verdict", {name: cpu.verdict == gpu.verdict for name, (cpu, gpu) in pairs.items()})
    tally("the same findings", {name: findings_of(cpu) == findings_of(gpu) for name, (cpu, gpu) in pairs.items()})


if __name__ == "__main__":
    main(sys.argv[1:] or ("trained", "published", "reported", "damaged", "wild"))
