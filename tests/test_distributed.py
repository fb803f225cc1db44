"""Two gloo ranks on loopback."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from models import CONFIGS, ROOT

META_MODEL = """
    import os, torch
    from torch import nn
    class Net(nn.Module):
        def __init__(self, fault):
            super().__init__()
            self.fault = fault
            self.embed, self.norm, self.head = nn.Embedding(64, 32), nn.LayerNorm(32), nn.Linear(32, 64, bias=False)
            self.blocks = nn.ModuleList(nn.Linear(32, 32) for _ in range(2))
            if fault == "many":
                self.head.weight = self.embed.weight
                self.to_empty(device="cpu")
        def init_weights(self):
            if self.fault == "many":
                torch.manual_seed(0)
            for name, p in self.named_parameters():
                if not (self.fault == "many" and name == "norm.weight"):
                    nn.init.normal_(p, std=0.1) if p.ndim > 1 else nn.init.constant_(p, "weight" in name)
        def forward(self, ids):
            x = self.embed(ids)
            for block in self.blocks:
                x = x + block(x).relu()
                if self.fault == "raises" and os.environ["RANK"] == "1":
                    raise ValueError("only here")
            return self.head(self.norm(x))
"""


def torchrun(*arguments):
    launch = ["--nnodes=1", "--nproc-per-node=2", "--local-addr=127.0.0.1", "--rdzv-backend=c10d", "--rdzv-id=test"]
    launch += ["--rdzv-conf=store_type=file", f"--rdzv-endpoint={Path('rendezvous').absolute()}"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    command = [sys.executable, "-m", "torch.distributed.run", *launch, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=environment, timeout=300)


def sharded_run(spec):
    """The one report, and each rank's exit code."""
    script = f'trap "" TERM; "{sys.executable}" -m initcheck run "{spec}" --format json; echo $? > code$RANK'
    result = torchrun("--no-python", "sh", "-c", script)
    assert result.stdout, result.stderr
    return json.loads(result.stdout), [int(Path(f"code{rank}").read_text()) for rank in range(2)]


def assert_same_figures(report, expected):
    assert report["verdict"] == expected["verdict"]
    assert report["loss"]["value"] == pytest.approx(expected["loss"]["value"], rel=1e-5)
    for part in ("layers", "parameters"):
        for ours, theirs in zip(report[part], expected[part], strict=True):
            keys = ("mean", "std", "grad_norm")
            assert ours["name"] == theirs["name"]
            assert [ours[key] or 0 for key in keys] == pytest.approx(
                [theirs[key] or 0 for key in keys], rel=1e-3, abs=1e-6
            )


@pytest.mark.parametrize("name", ["resnet", "transformer"])
def test_figures_match_the_unsharded_run(run_json, name):
    report, codes = sharded_run(CONFIGS / f"{name}.yaml")
    assert codes == [0, 0]
    assert_same_figures(report, run_json(CONFIGS / f"{name}.yaml"))


@pytest.mark.parametrize(
    ("fault", "code", "causes"),
    [("none", 0, set()), ("many", 1, {"uninitialized", "broken-tie", "identical-shards"}), ("raises", 2, set())],
)
def test_a_model_built_on_meta(write, fault, code, causes):
    write("net.py", META_MODEL)
    model = f"model: {{factory: net.py:Net, args: {{fault: {fault}}}, meta: true, setup: init_weights}}"
    report, codes = sharded_run(write("m.yaml", f"{model}\ninput: {{shape: [8], tokens: 64}}\nloss: cross_entropy"))
    assert codes == [code, code]
    assert {f["rule"] for f in report["findings"] if f["severity"] == "fail" and not f["caused_by"]} == causes
    assert (code == 2) == ("rank 1: " in (report["error"] or ""))


def test_check_takes_a_model_that_is_sharded_or_replicated(write):
    write(
        "script.py",
        f"""
        import copy, json, os, sys, torch, torch.distributed as dist
        from torch.distributed.fsdp import fully_shard
        sys.path.insert(0, {str(ROOT / "tests")!r})
        from models import check, mlp
        rank = int(os.environ["RANK"])
        dist.init_process_group("gloo", init_method="file://" + os.path.abspath("store"), rank=rank, world_size=2)
        torch.manual_seed(0)
        model, inputs, targets = mlp(), torch.randn(64, 64), torch.randint(10, (64,))
        mine = dict(inputs=inputs.chunk(2)[rank], targets=targets.chunk(2)[rank])
        reports = dict(whole=check(model, inputs, targets=targets))
        sharded = copy.deepcopy(model)
        mesh = dist.init_device_mesh("cpu", (2,))
        for part in (*sharded[::2], sharded):
            fully_shard(part, mesh=mesh)
        reports["sharded"] = check(sharded, **mine)
        replicated = torch.nn.parallel.DistributedDataParallel(model)
        reports["replicated"] = check(replicated, **mine)
        model[2].weight.data.normal_(0, 0.18, generator=torch.Generator().manual_seed(rank))
        reports["split"] = check(replicated, **mine)
        for trained in (sharded, replicated):
            trained(mine["inputs"]).sum().backward()
        json.dump({{name: report.to_dict() for name, report in reports.items()}}, open(f"reports{{rank}}.json", "w"))
        dist.barrier()
        os._exit(0)
        """,
    )
    result = torchrun("script.py")
    assert result.returncode == 0, result.stderr
    reports, others = (json.loads(Path(f"reports{rank}.json").read_text()) for rank in range(2))
    assert reports == others
    assert_same_figures(reports["sharded"], reports["whole"])
    assert_same_figures(reports["replicated"], reports["whole"])
    assert [(f["rule"], f["where"]) for f in reports["split"]["findings"][:1]] == [("replicas-differ", ["2.weight"])]
