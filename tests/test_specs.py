"""Specs as people write them, and the errors for those that are wrong."""

import json
from pathlib import Path

import jsonschema
import pytest
import torch
import yaml
from models import CONFIGS, LAYERS, ROOT, same, snapshot

import initcheck

NET = """
    from torch import nn
    def build(width=8, **others):
        assert all(isinstance(value, float) for value in others.values())
        return nn.Sequential(nn.Linear(4, width), nn.ReLU(), nn.Linear(width, 3))
"""
FACTORY = "model: {factory: net.py:build}\ninput: {shape: [4]}\n"
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i}: &a{i} [{', '.join([f'*a{i - 1}'] * 9)}]\n" for i in range(1, 30))


def layers(text, shape="[16]"):
    return f"model:\n  layers: {text}\ninput: {{shape: {shape}}}\n"


@pytest.mark.parametrize("config", sorted(CONFIGS.glob("*.yaml")), ids=lambda path: path.stem)
def test_shipped_configs(cli, config):
    result = cli("run", config, "--strict")
    assert result.exit_code == config.stem.startswith("broken")
    assert max(len(line) for line in result.stdout.splitlines() if "configs" not in line) <= 80
    jsonschema.validate(yaml.safe_load(config.read_text()), json.loads(cli("schema").stdout))


def test_the_stored_json_schema_is_current(cli):
    stored, current = json.loads((ROOT / "docs/spec.schema.json").read_text()), json.loads(cli("schema").stdout)

    def keys(schema):
        return {name: list(part["properties"]) for name, part in {"": schema, **schema["$defs"]}.items()}

    assert keys(stored) == keys(current), "run make docs"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("model:\n  layers: [ReLU\ninput: 3", "line 3: bad YAML"),
        (LAYERS + "los: mse", "line 3: unknown key 'los'. Did you mean 'loss'?"),
        (LAYERS + "thresholds: {activation_jmp: 3}", "Did you mean 'activation_jump'?"),
        (LAYERS + "input: {shape: [3]}", "line 3: the key 'input' is repeated"),
        (LAYERS + "init: xaiver", "Did you mean 'xavier'?"),
        (LAYERS + "init:\n  - match: *.weight", "quotes"),
        (LAYERS + "loss: crosentropy", "Did you mean 'cross_entropy'?"),
        (LAYERS + "batch: 0", "batch"),
        (LAYERS + "init: {scheme: normal, std: yes}", "true or false"),
        (LAYERS + "batch: 1000000000000", "out of memory"),
        (LAYERS + "thresholds: {gradient_flow: .nan}", "finite"),
        (LAYERS + "ignore: [{rule: dead-rleu, reason: x}]", "Did you mean 'dead-relu'?"),
        (LAYERS + "ignore: [{rule: dead-relu}]", "reason is missing"),
        (layers("[Linaer]"), "line 2: unknown layer 'Linaer'. Did you mean 'Linear'?"),
        (layers("[{Linear: {out_feature: 3}}]"), "Did you mean 'out_features'?"),
        (
            layers("[{Linear: [20, 4]}]"),
            "layer 0 (Linear) has in_features=20, so it needs shape [64, 20], but gets [64, 16]",
        ),
        (layers("[{residual: [{Linear: 3}]}]"), "[64, 3] to [64, 16]"),
        (layers("[{Conv2d: [4, 9]}]", "[1, 5, 5]"), "layer 0 (Conv2d) cannot take an input of shape [64, 1, 5, 5]"),
        (layers("[{Linear: {out_features: 3, bias: nope}}]"), "true or false"),
        (layers("[{repeat: 1000000000, layers: [ReLU]}]"), "more than 50,000 layers"),
        (layers("[{repeat: 999, layers: [{repeat: 999, layers: [ReLU]}]}]"), "more than 50,000 layers"),
        (layers("[{repeat: 40000, layers: [{Linear: 20000}]}]"), "out of memory"),
        (layers("[{Linear: 1000000}, {Linear: 1000000}]"), "out of memory"),
        (layers("[!!python/object/apply:os.getcwd []]"), "bad YAML"),
        pytest.param(BOMB, "more than 200,000 values", id="alias bomb"),
        pytest.param("a: " + "[" * 100 + "]" * 100, "nested more than 64", id="deep"),
        pytest.param("#" * 2**20 + "\n" + LAYERS, "larger than 1 MiB", id="large"),
        pytest.param("a: " + "[" * 500_000, "nest", id="very deep"),
        ("a: &a [*a]", "no finished anchor"),
        (FACTORY.replace("net.py", "nope.py"), "no file"),
        (FACTORY.replace("build", "biuld"), "Did you mean 'build'?"),
        (FACTORY.replace("[4]", "[5]"), "layer 0 (Linear, weight [8, 4]), given [64, 5], failed"),
        ("model: {factory: net.py:build}", "nothing says what the model takes"),
    ],
)
def test_a_bad_spec_gets_one_message(cli, write, text, message):
    write("net.py", NET)
    result = cli("run", write("bad.yaml", text))
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
    assert sum(not line.startswith("[") for line in result.stderr.splitlines()) == 1  # the others are progress


@pytest.mark.parametrize(
    ("body", "message"),
    [("raise ValueError('no luck')", "no luck"), ("sys.exit(0)", "sys.exit(0)"), ("return 3", "returned int")],
)
def test_a_factory_that_gives_no_model(cli, write, body, message):
    write("net.py", f"import sys\ndef build():\n    {body}")
    quiet, verbose = cli("run", write("m.yaml", FACTORY)), cli("run", "m.yaml", "--verbose")
    assert quiet.exit_code == 2
    assert message in quiet.stderr
    assert "Traceback" not in quiet.stderr
    assert "Traceback" in verbose.stderr


def test_typed_and_saved_forms_mean_the_same(run_json, write):
    clean = LAYERS + "init: [he, {match: '2.*', scheme: normal, std: 0.001}]\nloss: cross_entropy\n"
    typed = (
        "model: {layers: [{linear: [16, 3.2e1]}, relu, {nn.Linear: {out_features: 4}}]}\ninput: {shape: 16}\n"
        "init: [Kaiming_Normal, {match: '2.*', scheme: normal, std: 1e-3}]\nloss: CrossEntropyLoss\n"
    )
    expected = run_json(write("m.yaml", clean))
    for encoding in ("utf-8-sig", "utf-16"):
        Path("m.yaml").write_bytes(typed.replace("\n", "\r\n").encode(encoding))
        assert run_json("m.yaml") == expected


def test_exponents_are_numbers_inside_args(run_json, write):
    write("net.py", NET)
    assert run_json(
        write("m.yaml", FACTORY), "--set", "model.args={eps: 1e-5, big: 2E3, less: -.5}", "--set", "model.args.width=20"
    )["parameters"][0]["shape"] == [20, 4]


def test_a_seed_decides_everything(run_json, write):
    spec = write("m.yaml", layers("[{Linear: 32}, ReLU, {Dropout: 0.5}, {Linear: 4}]"))
    assert run_json(spec) == run_json(spec) != run_json(spec, "--seed", 1)
    assert same(snapshot(initcheck.build(spec)), snapshot(initcheck.build(spec)))
    assert initcheck.build(spec)[0].weight.std().item() == pytest.approx(run_json(spec)["parameters"][0]["std"])


def test_files_of_the_same_name_do_not_collide(cli, write):
    for folder, width in (("a", 5), ("b", 7)):
        write(f"{folder}/sizes.py", f"WIDTH = {width}")
        write(
            f"{folder}/model.py",
            "from torch import nn\nfrom sizes import WIDTH\ndef build(): return nn.Linear(4, WIDTH)",
        )
        write(f"{folder}/m.yaml", FACTORY.replace("net.py", "model.py"))
    lines = cli("run", "a/m.yaml", "b/m.yaml", "a/m.yaml", "--format", "json").stdout.splitlines()
    assert [json.loads(line)["parameters"][0]["shape"][0] for line in lines] == [5, 7, 5]


def test_a_file_in_a_package_or_named_like_a_library(run_json, write):
    write("pkg/__init__.py", "")
    write("pkg/parts.py", NET)
    write("pkg/net.py", "from .parts import build")
    write("json.py", NET)
    assert run_json("pkg/net.py:build", "--input", 4)["layers"] == run_json("json.py:build", "--input", 4)["layers"]


def test_ten_thousand_layers_hit_no_recursion_limit(run_json, write):
    report = run_json(write("m.yaml", layers("[{repeat: 5000, layers: [{Linear: 4}, Tanh]}]", "[4]")), "--batch", 2)
    assert len(report["layers"]) == 10_001


@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM"])
def test_recurrent_and_transformer_layers_build(write, kind):
    text = layers(
        f"[{{Embedding: 16}}, {{{kind}: {{hidden_size: 8, bidirectional: true}}}}, "
        f"{{TransformerEncoderLayer: 2}}, MeanPool, {{Linear: 3}}]",
        "[10], tokens: 50",
    )
    assert initcheck.build(write("m.yaml", text))(torch.randint(50, (2, 10))).shape == (2, 3)


def test_stored_specs_and_baselines_still_open(run_json):
    """These files never change: they stand for what users have committed."""
    stored = ROOT / "tests/stored"
    assert run_json(stored / "schema1.yaml", "--baseline", stored / "schema1.json")["verdict"] == "pass"


def test_a_factory_may_build_a_sparse_parameter(write, run_json):
    code = """
        import torch
        def build():
            model = torch.nn.Linear(4, 3)
            model.extra = torch.nn.Parameter(torch.eye(4).to_sparse(), requires_grad=False)
            return model
    """
    write("net.py", code)
    assert "extra" in [p["name"] for p in run_json("net.py:build", "--input", 4)["parameters"]]
