"""Real training code, and models from other libraries. Nothing here is downloaded."""

import json
import math
import sys
from pathlib import Path

import pytest
import torch
from models import DEEP_MODELS, Net, check, mlp, rules_of, same, snapshot
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional as F

import initcheck

TINY_GPT2 = {"n_layer": 2, "n_embd": 64, "n_head": 2, "vocab_size": 300, "bos_token_id": 0, "eos_token_id": 0}
GPT = """
    from dataclasses import dataclass
    import torch
    from torch import nn
    from torch.nn import functional as F

    @dataclass
    class Config:
        n_layer: int = 1

    class GPT(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.embed, self.norm, self.head = nn.Embedding(200, 32), nn.LayerNorm(32), nn.Linear(32, 200, bias=False)
            layer = lambda: nn.TransformerEncoderLayer(32, 2, 64, batch_first=True, norm_first=True)
            self.blocks = nn.Sequential(*(layer() for _ in range(config.n_layer)))

        def init_weights(self):
            for name, p in self.named_parameters():
                p.normal_(0, 0.02) if p.ndim > 1 else p.fill_("weight" in name)

        def forward(self, idx, targets, mask, timestep, return_dict):
            assert return_dict is False and mask.eq(1).all() and timestep.dtype == torch.int64 and timestep.ndim == 1
            logits = self.head(self.norm(self.blocks(self.embed(idx))))
            return logits, F.cross_entropy(logits.flatten(0, 1), targets.flatten())

    def step(model, batch):
        return model(**batch)[1]
"""
GPT_SPEC = """
    pythonpath: [..]
    model:
      factory: src.model:GPT
      args:
        config: {factory: src.model:Config, args: {n_layer: 2}}
      meta: true
      setup: [init_weights]
      mode: as-built
    inputs:
      idx: {shape: [24], tokens: 200}
      targets: {shape: [24], tokens: 200}
      timestep: {shape: [], range: [0, 1000], dtype: int64}
      mask: {shape: [24], fill: 1}
      return_dict: {value: false}
    output: 0
    loss: {output: 1}
"""


def test_real_training_code(run_json, write):
    write("src/model.py", GPT)
    report = run_json(spec := write("specs/gpt.yaml", GPT_SPEC))
    assert (report["verdict"], report["loss"]["expected"]) == ("pass", math.log(200))
    assert run_json(spec, "--set", "loss={step: ../src/model.py:step}")["loss"] == report["loss"]
    assert (
        len(run_json(spec, "--set", "model.args.config.args.n_layer=3")["parameters"]) == len(report["parameters"]) + 12
    )
    assert run_json(spec, "--set", "model.setup=[]")["findings"][0]["rule"] == "uninitialized"


def test_torchvision_and_the_written_spec(run_json):
    report = run_json("torchvision.models:resnet18", "--input", "3x64x64", "--batch", 8, "--write-spec", "specs/r.yaml")
    assert (report["verdict"], report["loss"]["expected"]) == ("pass", math.log(1000))
    assert run_json("specs/r.yaml")["layers"] == report["layers"]


def test_timm_tells_the_input(run_json):
    report = run_json("timm:test_vit", "--batch", 4)
    assert report["verdict"] == "pass"
    assert report["layers"][0]["shape"] == [4, 3, 160, 160]


@pytest.fixture
def gpt2():
    import transformers

    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**TINY_GPT2))


def test_transformers_by_type_folder_and_config(run_json, gpt2):
    gpt2.save_pretrained("saved")
    by_type = run_json("hf:gpt2", "--set", f"model.args={json.dumps(TINY_GPT2)}")
    assert (by_type["verdict"], by_type["loss"]["expected"]) == ("pass", math.log(300))
    assert run_json("saved")["layers"] == run_json("saved/config.json")["layers"] == by_type["layers"]
    assert len(run_json("saved", "--set", "model.args.num_hidden_layers=1")["layers"]) < len(by_type["layers"])


def test_a_type_with_several_classes_is_built(run_json):
    assert run_json("hf:deit", "--set", "model.args={num_hidden_layers: 1, image_size: 32}")["verdict"] == "pass"


@pytest.mark.parametrize(
    ("kind", "said"),
    [("speech_to_text", "nothing says what"), ("canine", "nothing says what"), ("encodec", "input was guessed")],
)
def test_an_input_that_cannot_be_guessed_is_asked_for(cli, kind, said):
    result = cli("run", f"hf:{kind}", *(["--set", "model.args.num_hidden_layers=1"] if kind == "canine" else []))
    assert (result.exit_code, said in result.stderr) == (2, True)


def test_fine_tuning_with_a_new_head_or_lora(run_json, gpt2):
    gpt2.save_pretrained("saved")
    head = ("--set", "model.task=SequenceClassification", "--set", "model.args={num_labels: 3, pad_token_id: 0}")
    assert [p["name"] for p in run_json("saved", "--pretrained", *head)["parameters"] if not p["pretrained"]] == [
        "score.weight"
    ]
    report = run_json("saved", "--pretrained", "--set", "model.lora={target_modules: [c_attn]}")
    assert report["verdict"] == "pass"
    assert all(("lora" in p["name"]) == p["trainable"] != p["pretrained"] for p in report["parameters"])


def test_a_declared_tie_that_came_apart(gpt2):
    gpt2.lm_head.weight = nn.Parameter(0.02 * torch.randn(300, 64))
    assert rules_of(check(gpt2, torch.randint(300, (6, 10)))) == {"broken-tie"}


def test_remote_code_is_not_trusted(cli, write):
    write("remote/code.py", "open('ran', 'w')")
    write("remote/config.json", json.dumps({"model_type": "mine", "auto_map": {"AutoConfig": "code.C"}}))
    result = cli("run", "remote")
    assert result.exit_code == 2
    assert "trust_remote_code" in result.stderr
    assert not Path("ran").exists()


def test_a_missing_library_gets_its_install_line(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    assert "pip install timm" in cli("run", "timm:resnet18").stderr


def test_weights_that_look_trained_are_not_redrawn():
    model = mlp(4, scale=0.3, width=128)
    for layer in model[:-1:2]:
        layer.weight.data *= torch.rand(128, 1) + 0.5
    before = snapshot(model[:-1])
    recipe = initcheck.fix(model, torch.randn(48, 128), loss="cross_entropy")
    assert recipe.before.structure.parameters["0.weight"].pretrained
    assert same(snapshot(model[:-1]), before)


def test_trained_norms_mark_a_model_as_pretrained_but_not_its_new_head():
    model = mlp(norm=nn.BatchNorm1d)
    for number, norm in enumerate(model[1::3]):
        nn.init.normal_(norm.weight, 0.5 + number / 2, 0.1)
        for bias in (norm.bias, model[3 * number].bias):
            nn.init.normal_(bias, 0, 0.1)
    assert [p["name"] for p in check(model).to_dict()["parameters"] if not p["pretrained"]] == ["9.weight", "9.bias"]


@pytest.mark.parametrize(
    ("gain", "shift", "trained"),
    [
        ((1, 0.5), (0, 1.5), True),
        ((0, 0.02), (0, 0.1), False),
        ((0.5, 0.3), (0.5, 0.3), False),
        ((1, 0.02), (0, 1), False),
    ],
)
def test_one_widely_spread_norm_marks_a_stem_as_pretrained(gain, shift, trained):
    model = nn.Sequential(nn.Linear(64, 64, bias=False), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 32))
    nn.init.normal_(model[0].weight, std=0.2)
    nn.init.normal_(model[1].weight, *gain)
    nn.init.normal_(model[1].bias, *shift)
    assert [p["pretrained"] for p in check(model).to_dict()["parameters"]] == [trained] * 3 + [False] * 2


@pytest.mark.parametrize(
    ("load", "expected"),
    [("torch.load('w.pt')", True), ("load_file('w.safetensors')", True), ("make().state_dict()", False)],
)
def test_a_factorys_own_loading_is_seen(run_json, write, load, expected):
    torch.save(weights := nn.Linear(4, 3).state_dict(), "w.pt")
    save_file(weights, "w.safetensors")
    code = "import torch\nfrom safetensors.torch import load_file\ndef make(): return torch.nn.Linear(4, 3)\n"
    write("net.py", f"{code}def build():\n    (m := make()).load_state_dict({load})\n    return m")
    assert [p["pretrained"] for p in run_json("net.py:build", "--input", 4)["parameters"]] == [expected] * 2


def test_a_diffusers_unet_with_a_timestep(run_json, write):
    spec = """
        model:
          factory: diffusers:UNet2DModel
          args:
            block_out_channels: [32, 64]
            down_block_types: [DownBlock2D, AttnDownBlock2D]
            up_block_types: [AttnUpBlock2D, UpBlock2D]
        inputs:
          sample: {shape: [3, 16, 16]}
          timestep: {shape: [], range: [0, 1000], dtype: int64}
        batch: 6
        loss: mse
    """
    assert run_json(write("unet.yaml", spec))["verdict"] == "pass"


@pytest.mark.parametrize("kind", DEEP_MODELS)
def test_an_exported_model_is_followed_as_the_original_is(kind):
    def weight_layers(report):
        return [
            figure for layer in report.structure.layers if layer.role == "weight" for figure in (layer.mean, layer.std)
        ]

    model, inputs = DEEP_MODELS[kind](2)
    exported = torch.export.export(model, (inputs,)).module()
    before, ours, theirs = snapshot(exported), check(exported, inputs), check(model, inputs)
    assert ours.verdict == theirs.verdict
    assert weight_layers(ours)[-2:] == pytest.approx(weight_layers(theirs)[-2:], rel=1e-4)
    assert len(weight_layers(ours)) >= len(weight_layers(theirs))
    assert same(snapshot(exported), before)


def test_a_hydra_config(run_json, write):
    write("conf/train.yaml", "defaults: [{model: small}, _self_]\nclasses: 3")
    write("conf/model/small.yaml", "_target_: torch.nn.Linear\nin_features: 8\nout_features: ${classes}")
    spec = write("m.yaml", "model: {hydra: {config: conf/train.yaml, overrides: [classes=5]}}\ninput: {shape: [8]}")
    assert run_json(spec)["parameters"][0]["shape"] == [5, 8]


def test_a_lightning_module_runs_its_training_step():
    import lightning

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = mlp()

        def training_step(self, batch, batch_idx):
            self.log("loss", loss := F.cross_entropy(self.net(batch[0]), batch[1]))
            return loss

    model, inputs, targets = Classifier(), torch.randn(48, 64), torch.randint(10, (48,))
    report = initcheck.check(model, inputs, targets)
    assert report.verdict == "pass"
    assert report.to_dict()["loss"]["value"] == pytest.approx(F.cross_entropy(model.net(inputs), targets).item())


def test_a_model_that_cannot_be_followed_is_reported_as_unseen_not_as_passed():
    report = check(Net(lambda m, x: torch.vmap(m.body)(x), body=mlp()))
    assert report.verdict == "warn"
    assert rules_of(report) == {"nothing-judged"}
