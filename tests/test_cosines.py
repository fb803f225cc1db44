"""Cosines as the scores of a cross-entropy, at scales that can bring it down and that cannot."""

import pytest
import torch
from models import Net, mlp
from torch import nn
from torch.nn import functional as F

import initcheck


def unit(x):
    return F.normalize(x, dim=-1)


def by_hand(x):
    return x / x.norm(dim=-1, keepdim=True)


def one_tower(net, x, y):
    both = unit(net.first(torch.cat([x, y])))
    return (both @ both.T * net.scale).masked_fill(torch.eye(64, dtype=torch.bool), -1e4)[:32].roll(32, 1)


SCORES = {
    "scaled first": lambda net, x, y: net.scale * unit(net.first(x)) @ unit(net.second(y)).T,
    "scaled last": lambda net, x, y: (by_hand(net.first(x)) @ by_hand(net.second(y)).T) * net.scale,
    "fixed keys": lambda net, x, y: unit(net.first(x)) @ unit(net.second(y)).detach().T * net.scale,
    "classes": lambda net, x, y: F.linear(unit(net.first(x)), unit(net.classes)) * net.scale,
}


def findings(scores, scale):
    parts = {"scale": nn.Parameter(torch.tensor(scale)), "classes": nn.Parameter(torch.randn(100, 64) / 8)}
    model = Net(scores, first=mlp(2)[:-2], second=mlp(2)[:-2], **parts)
    report = initcheck.check(model, (torch.randn(32, 64), torch.randn(32, 64)), torch.arange(32), "cross_entropy")
    return [finding for finding in report.findings if finding.rule == "squashed-logits"]


@pytest.mark.parametrize("scale", [0.07, 1.0])
@pytest.mark.parametrize("name", SCORES)
def test_a_small_scale_is_measured_and_named(name, scale):
    (finding,) = findings(SCORES[name], scale)
    assert (finding.severity, finding.where) == ("warn", ("scale",))
    assert finding.value == pytest.approx(scale, rel=0.15)


def test_an_inverted_temperature_is_seen_behind_a_mask():
    assert findings(one_tower, 0.07)


@pytest.mark.parametrize("scale", [2.0, 1 / 0.07, 100.0])
@pytest.mark.parametrize("scores", [*SCORES.values(), one_tower])
def test_the_usual_scales_pass(scores, scale):
    assert not findings(scores, scale)


def test_weights_that_can_grow_need_no_scale():
    assert not findings(lambda net, x, y: F.linear(unit(net.first(x)), net.classes) * net.scale, 1.0)
