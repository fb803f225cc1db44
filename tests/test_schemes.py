"""Each scheme against its formula."""

import math
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import initcheck
from initcheck.schemes import draws
from initcheck.schemes.apply import apply_rules
from initcheck.schemes.names import SCHEMES
from initcheck.spec.schema import InitRule


def initialized(model, *rules):
    apply_rules(model, [InitRule.model_validate(rule) for rule in rules], seed=0)
    return model


@pytest.mark.parametrize("distribution", ["normal", "uniform"])
@pytest.mark.parametrize(
    ("rule", "variance"),
    [
        ({"scheme": "lecun"}, 1 / 400),
        ({"scheme": "glorot"}, 2 / 600),
        ({"scheme": "kaiming"}, 2 / 400),
        ({"scheme": "he", "mode": "fan_out"}, 2 / 200),
        ({"scheme": "he", "slope": 0.5}, 2 / (1.25 * 400)),
        ({"scheme": "xavier", "gain": 3}, 18 / 600),
        ({"scheme": "residual", "match": "weight", "depth": 16}, 0.02**2 / 16),
    ],
)
def test_variance(rule, variance, distribution):
    weight = initialized(nn.Linear(400, 200), {**rule, "distribution": distribution}).weight
    assert weight.var().item() == pytest.approx(variance, rel=0.02)
    assert (weight.abs().max().item() <= math.sqrt(3 * variance) * 1.0001) == (distribution == "uniform")


@pytest.mark.parametrize(
    "layer",
    [
        nn.ConvTranspose2d(128, 16, 4, 2, 1),
        nn.ConvTranspose2d(128, 64, 4, 2, 1, groups=4),
        nn.Conv2d(128, 128, 3, groups=32),
    ],
    ids=str,
)
def test_fan_in_keeps_the_variance(layer):
    output = initialized(layer, "lecun")(torch.randn(4, 128, 16, 16))
    assert output[..., 2:-2, 2:-2].var().item() == pytest.approx(1, rel=0.1)


def test_fan_out_of_a_depthwise_convolution_keeps_the_gradient():
    layer = initialized(nn.Conv2d(256, 256, 3, groups=256), {"scheme": "he", "mode": "fan_out"})
    output = layer(inputs := torch.randn(2, 256, 16, 16, requires_grad=True))
    output.backward(torch.randn_like(output))
    assert inputs.grad[..., 2:-2, 2:-2].var().item() == pytest.approx(2, rel=0.1)


def test_fused_gates_and_projections_are_drawn_apart():
    for gate in initialized(nn.LSTM(8, 32), "orthogonal").weight_hh_l0.chunk(4):
        assert torch.allclose(gate @ gate.T, torch.eye(32), atol=1e-5)
    assert initialized(nn.MultiheadAttention(128, 4), "xavier").in_proj_weight.var().item() == pytest.approx(
        1 / 128, rel=0.03
    )


@given(st.integers(1, 40), st.integers(1, 40), st.sampled_from([torch.float32, torch.float16]))
def test_orthogonal_in_any_shape(rows, columns, dtype):
    weight = initialized(nn.Linear(columns, rows, dtype=dtype), {"scheme": "orthogonal", "gain": 2}).weight
    assert torch.linalg.svdvals(weight.float()).tolist() == pytest.approx([2] * min(rows, columns), abs=0.01)


@pytest.mark.parametrize(
    "layer", [nn.Conv1d(6, 6, 3, padding=1), nn.Conv1d(6, 6, 3, padding=1, groups=3), nn.Linear(9, 9)]
)
def test_identity(layer):
    inputs = torch.randn(2, 6, 9)
    assert torch.allclose(initialized(layer, "identity")(inputs), inputs)


def test_truncated_sparse_and_embedding_schemes():
    truncated = initialized(nn.Linear(300, 300), {"scheme": "truncated_normal", "std": 0.02}).weight
    assert truncated.abs().max() <= 0.04
    assert truncated.std().item() == pytest.approx(0.02 * 0.8796, rel=0.02)
    sparse = initialized(nn.Linear(300, 300), {"scheme": "sparse", "density": 0.1}).weight
    assert sparse.count_nonzero(1).unique().tolist() == [30]
    assert sparse.square().sum(1).mean().item() == pytest.approx(1, rel=0.05)
    assert initialized(nn.Embedding(500, 64), "embedding").weight.std().item() == pytest.approx(1 / 8, rel=0.02)
    lengths = initialized(nn.Embedding(5, 64, padding_idx=0), "unit_norm").weight.norm(dim=1)
    assert lengths.tolist() == pytest.approx([0, 1, 1, 1, 1])


def test_bias_schemes():
    lstm = initialized(nn.LSTM(4, 2), "forget_bias")
    assert (lstm.bias_ih_l0 + lstm.bias_hh_l0).tolist() == [0, 0, 1, 1, 0, 0, 0, 0]
    rare = initialized(nn.Linear(4, 2), {"scheme": "class_prior", "prior": 0.01})
    assert rare.bias.sigmoid().tolist() == pytest.approx([0.01, 0.01])
    classes = initialized(nn.Linear(4, 3), {"scheme": "class_prior", "prior": [8, 1, 1]})
    assert classes.bias.softmax(0).tolist() == pytest.approx([0.8, 0.1, 0.1])
    centred = initialized(
        nn.Linear(8, 8), {"scheme": "centred_bias", "match": "bias"}, {"scheme": "he", "match": "weight"}
    )
    assert centred(torch.full((8,), 0.5)).abs().max() < 1e-6


@pytest.mark.parametrize("make", [lambda: nn.Linear(16, 16), lambda: nn.Conv1d(16, 16, 3, padding=1)])
def test_a_mirrored_relu_stack_is_linear(make):
    model = nn.Sequential(*(part for _ in range(20) for part in (make(), nn.ReLU())), make())
    initialized(model, "mirrored")
    a, b = torch.randn(2, 3, 16, 16)
    assert torch.allclose(model(a) + model(b), model(a + b), atol=1e-4)
    assert model(a).std().item() == pytest.approx(a.std().item() * math.sqrt(2), rel=0.2)


def test_weight_norm_gets_the_drawn_weight():
    layer = initialized(nn.utils.parametrizations.weight_norm(nn.Linear(400, 200)), "he")
    assert layer.weight.var().item() == pytest.approx(2 / 400, rel=0.02)


def test_later_rules_win_norms_are_spared_and_ties_match_by_any_name():
    model = nn.Sequential(nn.Embedding(9, 4), nn.LayerNorm(4), nn.Linear(4, 4), nn.Linear(4, 9))
    model[3].weight = model[0].weight
    initialized(model, "zeros", {"match": "3.weight", "scheme": "constant", "value": 2})
    assert [model[index].weight.unique().tolist() for index in range(4)] == [[2], [1], [0], [2]]


def test_residual_counts_the_additions(write):
    Path("m.yaml").write_text(
        "model: {layers: [{repeat: 9, layers: [{residual: [{Linear: 200}, ReLU, {Linear: 200}]}]}]}\n"
        "input: {shape: [200]}\ninit: [he, {scheme: residual, std: 0.03}]"
    )
    first, _, last = initcheck.build("m.yaml")[4].branch
    assert (first.weight.std().item(), last.weight.std().item()) == pytest.approx((0.1, 0.01), rel=0.02)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ({"scheme": "he", "match": "wieght"}, "matches no parameter"),
        ({"scheme": "he", "std": 1}, "he takes no 'std'"),
        ({"scheme": "constant"}, "needs 'value'"),
        ({"scheme": "forget_bias"}, "suits the scheme"),
        ({"scheme": "class_prior", "prior": [1, 2, 3]}, "cannot fill bias"),
    ],
)
def test_a_rule_that_cannot_apply_is_an_error(rule, message):
    with pytest.raises(initcheck.InitcheckError, match=message):
        initialized(nn.Linear(4, 4), rule)


def test_every_named_scheme_has_a_function():
    assert all(callable(getattr(draws, name)) for name in SCHEMES)
