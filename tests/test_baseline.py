import json
from pathlib import Path

import pytest
import torch
from models import CONFIGS, LAYERS, check, mlp

TRANSFORMER = CONFIGS / "transformer.yaml"


def drift(report):
    return [finding for finding in report["findings"] if finding["rule"] == "baseline-drift"]


@pytest.mark.parametrize("name", ["mlp", "lstm", "transformer"])
def test_another_seed_is_no_drift(cli, run_json, name):
    cli("run", CONFIGS / f"{name}.yaml", "-o", "base.json")
    assert not any(
        drift(run_json(CONFIGS / f"{name}.yaml", "--baseline", "base.json", "--seed", seed)) for seed in range(1, 6)
    )


def test_a_skipped_depth_scaling_fails_and_names_the_layers(cli, run_json):
    cli("run", TRANSFORMER, "-o", "base.json")
    report = run_json(TRANSFORMER, "--baseline", "base.json", "--set", "init={scheme: normal, std: 0.02}")
    assert report["verdict"] == "fail"
    assert len(drift(report)[0]["where"]) == 12
    assert drift(report)[0]["where"][0] == "2.branch.1.out_proj.weight"


def test_a_change_of_distribution_or_of_signal_alone_fails(cli, run_json):
    spec = CONFIGS / "mlp.yaml"
    cli("run", spec, "-o", "base.json")
    assert "kurtosis" in drift(run_json(spec, "--baseline", "base.json", "--set", "init=he_uniform"))[0]["message"]
    moved = run_json(spec, "--baseline", "base.json", "--set", "input.std=4")
    assert drift(moved)[0]["where"] == ["input"]


def test_one_stray_value_is_no_drift():
    model = mlp(width=256)
    Path("base.json").write_text(json.dumps(check(model, torch.randn(48, 256)).to_dict()))
    model[2].weight.data[0, 0] = 100 * model[2].weight.std()
    assert not drift(check(model, torch.randn(48, 256), baseline="base.json").to_dict())


def test_another_activation_fails(cli, run_json, write):
    cli("run", write("m.yaml", LAYERS), "-o", "base.json")
    assert (
        "is tanh, and was relu"
        in drift(run_json("m.yaml", "--baseline", "base.json", "--set", "model.layers.1=Tanh"))[0]["message"]
    )


def test_added_and_removed_parameters_are_listed(cli, run_json, write):
    cli("run", write("m.yaml", LAYERS), "-o", "base.json")
    write("m.yaml", LAYERS.replace("ReLU", "ReLU, Identity"))
    assert [f["where"] for f in drift(run_json("m.yaml", "--baseline", "base.json"))] == [
        ["3.weight", "3.bias"],
        ["2.weight", "2.bias"],
    ]


def test_one_file_serves_several_specs_and_may_be_reformatted(cli, write):
    specs = write("a.yaml", LAYERS), write("b.yaml", LAYERS + "init: he")
    reports = map(json.loads, cli("run", *specs, "--format", "json").stdout.splitlines())
    Path("base.json").write_text("\n".join(json.dumps(report, indent=2) for report in reports), encoding="utf-16")
    assert cli("run", *specs, "--baseline", "base.json", "--strict").exit_code == 0


OTHER = '{"schema": 1, "layers": [], "parameters": [{"name": "other", "mean": 0, "std": 1}]}'


@pytest.mark.parametrize(
    "text", ["", '{"schema": 1, "lay', "[]", '{"schema": 99, "layers": [], "parameters": []}', OTHER]
)
def test_a_bad_baseline_is_named(cli, write, text):
    result = cli("run", write("m.yaml", LAYERS), "--baseline", write("base.json", text))
    assert result.exit_code == 2
    assert "base.json" in result.stderr
