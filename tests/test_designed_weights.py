"""Weights whose size or form has a reason: under a mask, before a sine, or set by hand."""

import math

import pytest
import torch
from models import Net, check, edited, encoder, he, mlp, rules_of
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune

import initcheck


def pruned(scale):
    model = mlp(8, scale=scale, width=128)
    for layer in model[:-1:2]:
        prune.random_unstructured(layer, "weight", 0.75)
    return model, torch.randn(48, 128)


def test_a_mask_leaves_a_smaller_fan():
    report = check(*pruned(2.0))  # a quarter of the inputs, at twice the std
    assert report.verdict == "pass"
    assert report.structure.parameters["2.weight_orig"].use.fan_in == 32
    assert check(*pruned(1.0)).causes[0].rule == "scheme-mismatch"


def test_pruned_weights_are_repaired_for_that_fan():
    model, inputs = pruned(0.1)
    assert initcheck.fix(model, inputs, None, "cross_entropy").after.verdict == "pass"
    assert model[2].weight_orig.std().item() == pytest.approx(math.sqrt(2 / 32), rel=0.05)


def test_a_mask_that_keeps_the_largest_weights_is_not_held_against_them():
    model = mlp(width=128)
    for layer in model[:-1:2]:
        prune.l1_unstructured(layer, "weight", 0.8)
    assert check(model, torch.randn(48, 128)).verdict == "pass"


def test_random_zeros_and_ones_are_no_design():
    model = mlp()
    for layer in model[::2]:
        layer.weight.data.bernoulli_(0.5)
    recipe = initcheck.fix(model, torch.randn(48, 64), None, "cross_entropy")
    assert (recipe.before.causes[0].rule, recipe.after.verdict) == ("weight-mean", "pass")


def test_a_factor_that_is_no_mask_leaves_the_size_unjudged():
    weight, factor = nn.Parameter(torch.randn(64, 64)), torch.full((64, 64), 0.125)
    model = nn.Sequential(Net(lambda m, x: F.linear(x, m.weight * factor), weight=weight), mlp())
    assert check(model).verdict == "pass"


class Sine(nn.Module):
    def forward(self, x):
        return torch.sin(30 * x)


def siren():
    model = nn.Sequential(nn.Linear(2, 128), Sine(), *mlp(3, Sine, width=128))
    for layer in model[2::2]:
        nn.init.uniform_(layer.weight, -math.sqrt(6 / 128) / 30, math.sqrt(6 / 128) / 30)
    return model


def test_a_siren_passes_and_a_wrong_one_is_repaired_but_for_its_frequencies():
    model, inputs = siren(), torch.rand(64, 2) * 2 - 1
    assert check(model, inputs, loss="mse").verdict == "pass"
    first = model[0].weight.clone()
    for layer in model[2:-1:2]:
        layer.reset_parameters()
    recipe = initcheck.fix(model, inputs, None, "mse")
    assert (recipe.before.verdict, recipe.after.verdict) == ("fail", "pass")
    assert model[4].weight.std().item() == pytest.approx(128**-0.5 / 30, rel=0.05)
    assert torch.equal(model[0].weight, first)


def test_a_bilinear_upsampler_is_no_fault_and_outlasts_a_repair():
    ramp = 1 - (torch.arange(4) - 1.5).abs() / 2
    kernel = torch.eye(2)[:, :, None, None] * ramp.outer(ramp)
    body = [part for _ in range(6) for part in (he(nn.Conv2d(8, 8, 3, padding=1), 0.2), nn.ReLU())]
    model = nn.Sequential(*body, nn.Conv2d(8, 2, 1), nn.ConvTranspose2d(2, 2, 4, 2, 1, bias=False))
    recipe = initcheck.fix(edited(model, "13.weight", lambda weight: weight.copy_(kernel)), torch.randn(4, 8, 16, 16))
    assert recipe.before.verdict == "fail" != recipe.after.verdict
    assert "weight-mean" not in rules_of(recipe.before)
    assert torch.equal(model[13].weight, kernel)


@pytest.mark.parametrize("norm", [lambda: nn.InstanceNorm1d(16), lambda: nn.GroupNorm(4, 16)])
def test_a_norm_over_positions_does_not_hide_positive_weights(norm):
    convolutions = [edited(nn.Conv1d(16, 16, 3), "weight", nn.init.uniform_) for _ in range(4)]
    body = [part for convolution in convolutions for part in (convolution, norm(), nn.ReLU())]
    (cause, *_) = check(nn.Sequential(*body, nn.Conv1d(16, 2, 1)), torch.randn(8, 16, 40), loss=None).causes
    assert (cause.rule, cause.severity) == ("weight-mean", "fail")


@pytest.mark.parametrize("looked_up", [False, True])
def test_the_position_table_shrinks_where_it_drowns_the_tokens(looked_up):
    def forward(m, ids):
        return m.body(m.tokens(ids) + (m.places(torch.arange(9)) if looked_up else m.places.weight))

    tokens = edited(nn.Embedding(50, 64), "weight", lambda weight: weight.mul_(0.02))
    model, ids = Net(forward, tokens=tokens, places=nn.Embedding(9, 64), body=encoder()), torch.randint(50, (8, 9))
    recipe = initcheck.fix(model, ids, None, "cross_entropy")
    assert recipe.before.causes[0].rule == "drowned-term"
    assert "places.weight" in recipe.before.causes[0].fix
    assert [table.weight.std().item() for table in (tokens, model.places)] == pytest.approx([0.02, 0.02], rel=0.15)
