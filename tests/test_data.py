"""Real batches, checkpoints and precision."""

import math
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from models import LAYERS, Net, check, mlp, rules_of
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import initcheck

SPEC = LAYERS + "loss: cross_entropy\n"
SAVERS = {
    "b.npz": lambda x, y: np.savez("b.npz", x=x.double().numpy(), y=y.int().numpy()),
    "unnamed.npz": lambda x, y: np.savez("unnamed.npz", x.numpy(), y.numpy()),
    "b.pt": lambda x, y: torch.save((x, y), "b.pt"),
    "b.safetensors": lambda x, y: save_file({"inputs": x, "targets": y}, "b.safetensors"),
    "d.py:loader": lambda x, y: torch.save((x, y), "b.pt"),
}


@pytest.mark.parametrize("source", SAVERS)
def test_a_real_batch_from_anywhere(run_json, write, source):
    inputs, targets = torch.randn(40, 16), torch.randint(4, (40,))
    SAVERS[source](inputs, targets)
    write(
        "d.py",
        "import torch\nfrom torch.utils.data import *\n"
        "def loader(): return DataLoader(TensorDataset(*torch.load('b.pt')), 40)",
    )
    report = run_json(write("m.yaml", SPEC), "--data", source)
    assert report["batch"] == {"size": 40, "source": "real"}
    assert report["loss"]["value"] == pytest.approx(F.cross_entropy(initcheck.build("m.yaml")(inputs), targets).item())


def test_a_sorted_data_set_is_sampled(run_json, write):
    np.savez("b.npz", x_train=np.random.randn(1000, 16), y_train=np.repeat(np.arange(4), 250), names=np.array(["a"]))
    report = run_json(write("m.yaml", SPEC), "--data", "b.npz")
    assert (report["batch"]["size"], report["loss"]["expected"], report["verdict"]) == (64, math.log(4), "pass")


def test_a_checkpoint_with_more_blocks_is_an_error(cli, write):
    spec = write("m.yaml", "model: {layers: [{repeat: 4, layers: [{residual: [{Linear: 8}]}]}]}\ninput: {shape: [8]}")
    torch.save(initcheck.build(spec).state_dict(), "deep.pt")
    shallow = ("run", spec, "--checkpoint", "deep.pt", "--set", "model.layers.0.repeat=3")
    assert "has no 3.branch.0.weight" in cli(*shallow).stderr
    assert cli(*shallow, "--set", "model.fresh=3.*").exit_code == 0


def test_check_takes_a_loader():
    model, inputs, targets = mlp(), torch.randn(64, 64), torch.randint(10, (64,))
    report = check(model, DataLoader(TensorDataset(inputs, targets), 32))
    assert report.to_dict() == check(model, inputs[:32], targets=targets[:32]).to_dict()


def test_chance_follows_the_real_targets():
    rare = (torch.arange(400) < 8).long()
    report = check(nn.Sequential(mlp()[:-1], nn.Linear(64, 2)), torch.randn(400, 64), targets=rare)
    assert report.to_dict()["loss"]["expected"] == pytest.approx(-0.02 * math.log(0.02) - 0.98 * math.log(0.98))
    assert (report.verdict, rules_of(report)) == ("warn", {"class-prior"})
    values = 30 * torch.randn(48, 10)
    regression = check(mlp(), targets=values, loss="mse")
    assert regression.to_dict()["loss"]["expected"] == pytest.approx(values.var(0).mean().item())
    assert regression.verdict == "pass"


def test_chance_is_found_inside_a_custom_loss_and_only_there():
    targets = torch.randint(10, (48,))
    assert check(mlp(), targets=targets, loss=nn.CrossEntropyLoss()).to_dict()["loss"]["expected"] == math.log(10)
    assert "initial-loss" in check(mlp(), targets=targets, loss=nn.CrossEntropyLoss(reduction="sum")).skipped


@pytest.mark.parametrize(("options", "classes"), [({}, 5), ({"class_axis": -1}, 7)])
def test_the_class_axis_of_an_image(options, classes):
    report = check(nn.Conv2d(3, 5, 1), torch.randn(4, 3, 7, 7), **options)
    assert report.to_dict()["loss"]["expected"] == math.log(classes)


class Payload:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@pytest.mark.parametrize("flag", ["--data", "--checkpoint"])
@pytest.mark.parametrize("name", ["cut.pt", "cut.npz", "cut.safetensors", "code.pt", "other.pt", "missing.pt"])
def test_a_bad_file_is_named_and_runs_nothing(cli, write, flag, name):
    torch.save({"x": Payload()}, "code.pt")
    torch.save({"x": torch.zeros(8, 3), "y": torch.zeros(5)}, "other.pt")
    for suffix in ("pt", "npz", "safetensors"):
        Path(f"cut.{suffix}").write_bytes(Path("other.pt").read_bytes()[:300])
    result = cli("run", write("m.yaml", SPEC), flag, name)
    assert result.exit_code == 2
    assert name in result.stderr
    assert not Path("ran").exists()


def test_a_checkpoint_under_a_new_head(cli, run_json, write):
    old = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 1000))
    torch.save({"state_dict": {f"module.{name}": tensor for name, tensor in old.state_dict().items()}}, "old.pt")
    spec = write("m.yaml", SPEC.replace("]}", "], checkpoint: old.pt, freeze: '0.*'}", 1) + "init: he")
    assert [(p["pretrained"], p["trainable"]) for p in run_json(spec)["parameters"]] == [(True, False)] * 2 + [
        (False, True)
    ] * 2
    assert torch.equal(initcheck.build(spec)[0].weight, old[0].weight)
    assert "loaded: 544; newly drawn: 132" in cli("run", spec).stdout
    assert "[32, 16] there and [20, 16]" in cli("run", spec, "--set", "model.layers.0.Linear=20").stderr


def test_fix_never_redraws_loaded_weights(cli, write):
    save_file({"0.weight": 50 * torch.rand(32, 16), "0.bias": torch.zeros(32)}, "old.safetensors")
    spec = write("m.yaml", SPEC.replace("]}", "], checkpoint: old.safetensors}", 1))
    cli("fix", spec, "-o", "fixed.yaml")
    before, after = initcheck.build(spec), initcheck.build("fixed.yaml")
    assert torch.equal(before[0].weight, after[0].weight)
    assert not torch.equal(before[2].weight, after[2].weight)


@pytest.mark.parametrize("flag", ["--dtype", "--autocast"])
def test_an_overflow_shows_only_in_float16(run_json, write, flag):
    spec = write(
        "m.yaml",
        "model: {layers: [{Linear: 32}, LayerNorm, ReLU, {Linear: 4}]}\n"
        "input: {shape: [16], std: 1e4}\ninit: {match: 0.weight, scheme: normal}",
    )
    found = {dtype: {f["rule"] for f in run_json(spec, flag, dtype)["findings"]} for dtype in ("float16", "bfloat16")}
    assert "non-finite" in found["float16"] - found["bfloat16"]


def test_several_inputs_and_a_mask():
    def forward(m, x, mask):
        return m.head(m.attn(x, x, x, key_padding_mask=mask)[0] + x)

    model = Net(forward, attn=nn.MultiheadAttention(64, 4, batch_first=True), head=nn.Linear(64, 10))
    x, mask = torch.randn(6, 9, 64), torch.arange(9).expand(6, 9) > 6
    assert check(model, (x, mask)).verdict == check(model, {"x": x, "mask": mask}).verdict == "pass"


def test_a_compiled_model_is_seen_under_its_own_names():
    model, inputs = mlp(), torch.randn(48, 64)
    compiled = torch.compile(model, backend="eager")
    compiled(inputs)
    expected = check(model, inputs).to_dict()
    assert check(compiled, inputs).to_dict() == expected
    model[0].compile(backend="eager")
    call = model[0]._compiled_call_impl
    assert check(model, inputs).to_dict() == expected
    assert (model[0]._compiled_call_impl, model[1]._compiled_call_impl) == (call, None)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")
def test_a_loader_with_workers_needs_no_name_to_import(write, run_json):
    code = """
        import torch
        def loader():
            collate = lambda rows: torch.full((len(rows), 16), float(torch.utils.data.get_worker_info().num_workers))
            return torch.utils.data.DataLoader(range(8), 8, num_workers=2, collate_fn=collate)
    """
    write("my.data.py", code)
    assert run_json(write("net.yaml", LAYERS), "--data", "my.data.py:loader")["layers"][0]["mean"] == 2


def test_inputs_in_a_frozendict_are_followed_and_left_as_they_were():
    inputs = torch.randn(48, 64)
    before, model = inputs.clone(), Net(lambda m, batch: frozendict(logits=m.body(batch["x"].add_(0.1))), body=mlp())
    assert check(model, (frozendict(x=inputs),)).verdict == "pass"
    assert torch.equal(inputs, before)
