"""Models that rescale their own input, or make a vector of each of its values."""

import json

import pytest
import torch
from models import Net, check, encoder, mlp, rules_of
from torch import nn

from initcheck.preprocessing import arrivals

PIXELS = """
import torch
from torch import nn

class Standardize(nn.Module):
    def forward(self, x):
        return (x - torch.linspace(100, 140, 64)) / 60

class Pixels(nn.Module):
    def __init__(self, how, scale=1.0, depth=4):
        super().__init__()
        self.how, self.standardize = how, Standardize()
        self.body = nn.Sequential(*(part for _ in range(depth) for part in (nn.Linear(64, 64), nn.ReLU())))
        self.head = nn.Linear(64, 10)
        for layer in self.body[::2]:
            nn.init.normal_(layer.weight, std=scale * 32**-0.5)

    def forward(self, x):
        ways = {"divided": lambda: x / 255, "centred": lambda: x / 127.5 - 1, "module": lambda: self.standardize(x)}
        if self.how == "skip":
            return x[:, :10] + self.head(self.body(x / 255))
        return self.head(self.body(ways[self.how]()))
"""


@pytest.fixture
def pixels(write):
    write("pixels.py", PIXELS)

    def spec(args, given="input: {shape: [64]}"):
        return write("m.yaml", f"model: {{factory: 'pixels.py:Pixels', args: {args}}}\n{given}\nloss: cross_entropy")

    return spec


@pytest.mark.parametrize("given", ["input: {shape: [64]}", "inputs: {x: {shape: [64]}}"])
@pytest.mark.parametrize(("how", "mean", "std"), [("divided", 0, 255), ("centred", 127.5, 127.5), ("module", 120, 60)])
def test_an_input_of_unknown_scale_is_drawn_as_the_model_expects(run_json, pixels, given, how, mean, std):
    report = run_json(pixels(f"{{how: {how}}}", given))
    assert report["verdict"] == "pass"
    assert (report["layers"][0]["mean"], report["layers"][0]["std"]) == pytest.approx(
        (mean, std), rel=0.06, abs=0.05 * std
    )
    assert [finding["severity"] for finding in report["findings"] if finding["rule"] == "input-scale"] == ["note"]


def test_bytes_with_only_a_shape_cover_their_range(run_json, pixels):
    report = run_json(pixels("{how: centred}", "input: {shape: [64], dtype: uint8}"))
    assert report["verdict"] == "pass"
    assert report["layers"][0]["std"] == pytest.approx((2 / 3) ** 0.5, rel=0.1)  # He's gain on values even in [-1, 1]


def test_an_input_that_is_also_used_undivided_is_kept(run_json, pixels):
    assert run_json(pixels("{how: skip}"))["layers"][0]["std"] == pytest.approx(1, rel=0.05)


def test_a_scale_that_the_spec_gives_is_kept(run_json, pixels):
    report = run_json(pixels("{how: divided}", "input: {shape: [64], range: [0, 1]}"))
    assert report["layers"][0]["mean"] == pytest.approx(0.5, abs=0.02)
    assert report["findings"][0]["rule"] == "input-scale"


def test_faults_behind_the_rescaling_fail_and_are_repaired(cli, run_json, pixels):
    spec = pixels("{how: divided, scale: 0.01}")
    assert run_json(spec)["verdict"] == "fail"
    assert cli("fix", spec, "--output", "fixed.yaml").exit_code == 0
    assert run_json("fixed.yaml")["verdict"] == "pass"


def test_steps_are_taken_on_the_batch_that_was_judged(cli, pixels):
    report = json.loads(cli("run", pixels("{how: divided}"), "--steps", 2, "--format", "json").stdout)
    assert report["steps"][0]["loss"] == pytest.approx(report["loss"]["value"])


@pytest.mark.parametrize("multiplier", [255, 1 / 255])
def test_a_real_batch_that_is_rescaled_twice_is_blamed_on_that(multiplier):
    model, inputs = Net(lambda m, x: m.body(x * multiplier), body=mlp()), torch.rand(48, 64)
    report = check(model, inputs)
    assert [(cause.rule, cause.severity) for cause in report.causes] == [("input-scale", "fail")]
    assert "forward" in report.causes[0].fix
    (arrival,), scaled = arrivals(report.structure.layers), inputs.double().numpy() * multiplier
    assert (arrival.mean, arrival.std) == pytest.approx((scaled.mean(), scaled.std(ddof=1)))
    assert arrival.factor == pytest.approx(multiplier, rel=0.01)


def test_dark_frames_that_the_model_divides_do_not_fail():
    frames = 255 * torch.rand(48, 64) * (torch.rand(48, 64) < 0.05)
    model = Net(
        lambda m, x: m.body(x / 255), body=nn.Sequential(nn.Linear(64, 64, False), nn.ReLU(), nn.Linear(64, 10))
    )
    assert check(model, frames).verdict == "pass"


def test_a_series_less_its_last_value_may_be_small():
    series = torch.randn(48, 1) + 0.03 * torch.randn(48, 64)
    assert check(Net(lambda m, x: m.body(x - x[:, -1:]), body=mlp()), series).verdict == "pass"


@pytest.mark.parametrize("given", [False, True])
def test_a_boundary_point_at_zero_is_no_lost_signal(given):
    def forward(m, x, start):
        return (m.body(x) - 1).square().mean() + m.body(start if given else 0 * x[:1]).square().mean()

    model = Net(forward, body=mlp(activation=nn.Tanh, scale=0.8))
    assert check(model, (torch.randn(48, 64), torch.zeros(1, 64)), loss=lambda out, _: out).verdict == "pass"
    assert check(Net(lambda m, x: m.body(0 * x), body=model.body)).verdict == "fail"


def test_bytes_are_judged_as_they_reach_the_weights():
    inputs = torch.randint(256, (48, 64), dtype=torch.uint8)
    assert check(Net(lambda m, x: m.body(x.float()), body=mlp()), inputs).causes[0].rule == "input-scale"
    assert not rules_of(check(Net(lambda m, x: m.body(x / 127.5 - 1), body=mlp()), inputs))


def test_a_learned_vector_for_each_feature_may_be_small():
    vectors = nn.Parameter(0.02 * torch.randn(12, 64))
    body, head = encoder()[:-2], nn.Linear(64, 10)
    model = Net(lambda m, x: m.head(m.body(x[..., None] * m.vectors).mean(1)), vectors=vectors, body=body, head=head)
    assert check(model, torch.randn(32, 12)).verdict != "fail"


@pytest.mark.parametrize(("scale", "verdict"), [(1, "pass"), (0.1, "fail")])
def test_a_linear_layer_spelled_as_a_product_and_a_sum(scale, verdict):
    def layer():
        weight = nn.Parameter(torch.randn(256, 256) * scale * 128**-0.5)
        return Net(lambda m, x: (x[:, None] * m.weight).sum(-1).relu(), weight=weight)

    model = nn.Sequential(*(layer() for _ in range(5)), nn.Linear(256, 10))
    assert check(model, torch.randn(16, 256)).verdict == verdict
