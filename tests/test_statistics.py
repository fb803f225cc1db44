"""The reported figures against an independent computation."""

import copy
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from models import Net, assert_same_figures, check, encoder, mlp
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from initcheck.probe import moments, samples, weights
from initcheck.probe.half import WideProducts
from initcheck.probe.meter import Meter


def reference(model, inputs, targets):
    """In float64, with plain hooks and no in-place op."""
    model, outputs = copy.deepcopy(model).double(), {}
    for name, module in model.named_modules():
        module.inplace = False
        if not list(module.children()):
            module.register_forward_hook(lambda _, __, out, name=name: outputs.update({name: out}))
    loss = F.cross_entropy(model(inputs.double()).flatten(0, -2), targets.flatten())
    for output in outputs.values():
        if output.requires_grad:
            output.retain_grad()
    loss.backward()
    return loss.item(), outputs, dict(model.named_parameters())


def convolutional():
    return nn.Sequential(
        nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(True), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(3600, 10)
    )


@pytest.mark.parametrize(
    ("make", "shape", "labels"),
    [
        (mlp, (32, 64), (32,)),
        (lambda: mlp(activation=lambda: nn.ReLU(inplace=True)), (8, 50, 64), (8, 50)),
        (convolutional, (8, 3, 32, 32), (8,)),
    ],
    ids=["plain", "in place on a view", "convolutional"],
)
def test_figures_match_float64(make, shape, labels):
    model, inputs, targets = make(), torch.randn(shape), torch.randint(10, labels)
    loss, outputs, parameters = reference(model, inputs, targets)
    data = check(model, inputs, targets=targets).to_dict()
    assert data["loss"]["value"] == pytest.approx(loss, rel=1e-5)
    assert [layer["name"] for layer in data["layers"]] == ["input", *outputs]
    for layer in data["layers"][1:]:
        output = outputs[layer["name"]]
        assert layer["mean"] == pytest.approx(output.mean().item(), abs=1e-6)
        assert layer["std"] == pytest.approx(output.std().item(), rel=1e-5)
        assert layer["grad_norm"] == pytest.approx(output.grad.norm().item(), rel=1e-4)
    for entry in data["parameters"]:
        parameter = parameters[entry["name"]]
        assert (entry["mean"], entry["std"]) == pytest.approx(
            (parameter.mean().item(), parameter.std().item()), abs=1e-7
        )
        assert entry["grad_norm"] == pytest.approx(parameter.grad.norm().item(), rel=1e-4, abs=1e-6)


@given(
    power=st.integers(-30, 30),
    offset=st.sampled_from([0, 1, 1000]),
    count=st.sampled_from([7, 5000, 70_001, 200_704, 3_000_000]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float64]),
)
def test_moments_hold_at_any_scale(power, offset, count, dtype):
    values = ((torch.randn(count, generator=torch.Generator().manual_seed(1)) + offset) * 10.0**power).to(dtype)
    exact = values.double()
    meter = Meter(1)
    with np.errstate(all="ignore"):
        reading = meter.read("", values, values, 0)
        meter.read_gradient(reading, values)
        meter.collect()
    for mean, std in moments.fetch([reading.mean_and_std, moments.in_float64(values)]):
        assert std == pytest.approx(exact.std().item(), rel=1e-4, abs=0)
        assert abs(mean - exact.mean().item()) <= 1e-5 * exact.abs().max().item()
    norms = [reading.grad_norm[0], *moments.norms([values])]
    assert norms == pytest.approx([exact.norm().item()] * 2, rel=1e-4, abs=0)


@pytest.mark.parametrize(
    ("dtype", "scale"), [(torch.float16, 300), (torch.float16, 1e-4), (torch.float32, 1e30), (torch.float32, 1e-30)]
)
def test_extreme_inputs_keep_their_shape(dtype, scale):
    inputs = (torch.randn(64, 64) * scale).to(dtype)
    layer = check(nn.Sequential(nn.ReLU(), nn.Linear(64, 4)).to(dtype), inputs, loss=None).to_dict()["layers"][1]
    centred = (exact := inputs.double().relu()) - exact.mean()
    assert layer["std"] == pytest.approx(exact.std().item(), rel=1e-4, abs=0)
    assert layer["skew"] == pytest.approx((centred**3).mean().item() / exact.std(unbiased=False).item() ** 3, rel=1e-3)
    assert layer["kurtosis"] == pytest.approx(
        (centred**4).mean().item() / exact.var(unbiased=False).item() ** 2 - 3, rel=1e-3
    )
    assert layer["zeros"] == (exact == 0).double().mean().item()


def test_sampled_shares_match_theory():
    model = nn.Sequential(nn.Tanh(), nn.Linear(512, 4))
    layer = check(model, 2 * torch.randn(512, 512)).to_dict()["layers"][1]
    assert layer["saturated"] == pytest.approx(math.erfc(math.atanh(0.98) / 2 / math.sqrt(2)), abs=0.03)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_shelved_samples_keep_their_values_and_share_their_memory(dtype):
    shelf, drawn = samples.Shelf(), torch.randn(150, 8, 7, 64, dtype=dtype)
    kept = samples.arrays([shelf.keep(sample) for sample in drawn])
    assert np.array_equal(kept, drawn.double().numpy())
    assert len({id(sample.base) for sample in kept}) <= 3


def test_functional_activations_reused_modules_and_nested_outputs():
    model = Net(
        lambda m, x: {"a": (m.head(F.relu(m.fc(F.gelu(m.fc(x))))), None)}, fc=nn.Linear(64, 64), head=nn.Linear(64, 3)
    )
    layers = check(model).to_dict()["layers"]
    assert [layer["name"] for layer in layers] == ["input", "fc", "gelu()", "fc", "relu()", "head"]
    assert layers[4]["std_before"] == layers[3]["std"]


def test_a_hand_written_formula_is_one_layer():
    class Gelu(nn.Module):
        def forward(self, x):
            return 0.5 * x * (1 + torch.tanh(0.798 * (x + 0.0447 * x**3)))

    layers = check(mlp(1, Gelu)).to_dict()["layers"]
    assert [(layer["name"], layer.get("activation")) for layer in layers[1:]] == [
        ("0", None),
        ("1", "gelu"),
        ("2", None),
    ]


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_weight_shared_by_checkpoints_gets_its_whole_gradient(reentrant):
    def forward(m, x):
        x = m.stem(x)
        for _ in range(2):
            x = checkpoint(m.block, x, use_reentrant=reentrant)
        return m.head(x)

    block = nn.Sequential(nn.Linear(128, 128), nn.BatchNorm1d(128), nn.Tanh())
    model = Net(forward, stem=nn.Linear(64, 128), block=block, head=nn.Linear(128, 10))
    inputs, targets = torch.randn(16, 64), torch.randint(10, (16,))
    report = check(model, inputs, targets=targets)
    F.cross_entropy(model(inputs), targets).backward()
    norms = {entry["name"]: entry["grad_norm"] for entry in report.to_dict()["parameters"]}
    assert norms["block.0.weight"] == pytest.approx(block[0].weight.grad.norm().item(), rel=1e-5)
    assert report.verdict != "fail"


def test_a_sparse_gradient_is_coalesced():
    model = nn.Sequential(nn.Embedding(5, 64, sparse=True), nn.Linear(64, 10))
    ids, targets = torch.randint(5, (40,)), torch.randint(10, (40,))
    norm = check(model, ids, targets=targets).to_dict()["parameters"][0]["grad_norm"]
    F.cross_entropy(model(ids), targets).backward()
    assert norm == pytest.approx(model[0].weight.grad.to_dense().norm().item(), rel=1e-5)


def test_fused_attention_focus_matches_its_probabilities():
    model, inputs = encoder(1), torch.randn(4, 12, 64)
    model[0].self_attn.in_proj_weight.data *= 3
    normed = model[0].norm1(inputs)
    weights = model[0].self_attn(normed, normed, normed, average_attn_weights=False)[1]
    focus = next(layer.traits.focus for layer in check(model, inputs).structure.layers if layer.role == "attention")
    assert focus == pytest.approx(weights.amax(-1).mean().item(), rel=1e-4)


@pytest.mark.parametrize("outputs", [8, 40_000])
def test_half_products_in_float32_are_rounded_once(outputs):
    layer, inputs = nn.Linear(100, outputs, dtype=torch.bfloat16), torch.randn(16, 100).bfloat16()
    with WideProducts():
        (output := layer(inputs)).sum().backward()
    exact = F.linear(inputs.double(), layer.weight.double(), layer.bias.double())
    assert torch.allclose(output.double(), exact, rtol=2**-8, atol=1e-5)
    assert torch.allclose(layer.weight.grad.double(), inputs.double().sum(0).expand(outputs, -1), rtol=2**-8, atol=1e-5)


def test_large_gradients_are_freed_as_they_arrive():
    model, held = mlp(6, width=128), []
    model[0].weight.register_hook(lambda _: held.append(sum(layer.weight.grad is not None for layer in model[2:-1:2])))
    check(model, torch.randn(8, 128))
    assert held == [0]


@pytest.mark.parametrize("width", [4, 64])
def test_a_weight_that_is_viewed_with_more_axes_is_described(width):
    def forward(m, x):
        return torch.einsum("bhi,hio->bho", x.view(-1, 2, width), m.weight.view(2, width, width)).flatten(1)

    model = Net(forward, weight=nn.Parameter(torch.randn(2 * width, width) / width**0.5))
    (entry,) = check(model, torch.randn(8, 2 * width), loss="mse").to_dict()["parameters"]
    assert entry["std"] == pytest.approx(model.weight.std().item(), rel=1e-5)


class Synchronized(torch.autograd.Function):
    """The calls that SyncBatchNorm makes on GPUs."""

    @staticmethod
    def forward(context, x, gain, shift):
        context.save_for_backward(x, gain, shift)
        variance, mean = torch.var_mean(x, 0, correction=0)
        return torch.batch_norm_elemt(x, gain, shift, mean, (variance + 1e-5).rsqrt(), 1e-5)

    @staticmethod
    def backward(context, gradient):
        inputs = [tensor.detach().requires_grad_() for tensor in context.saved_tensors]
        with torch.enable_grad():
            return torch.autograd.grad(F.batch_norm(inputs[0], None, None, *inputs[1:], True), inputs, gradient)


def test_a_synchronized_batch_norm_is_a_norm_with_a_gradient():
    model, inputs = mlp(scale=0.05, norm=nn.BatchNorm1d), torch.randn(48, 64)
    expected = check(model, inputs).to_dict()
    for norm in model[1:-1:3]:
        norm.forward = lambda x, norm=norm: Synchronized.apply(x, norm.weight, norm.bias)
    with torch.library._scoped_library("aten", "IMPL") as kernels:
        kernels.impl("batch_norm_elemt", lambda x, w, b, mean, scale, _: (x - mean) * scale * w + b, "CPU")
        report = check(model, inputs).to_dict()
    assert_same_figures(report, expected)
    assert [f["rule"] for f in report["findings"]] == [f["rule"] for f in expected["findings"]]


def test_a_term_added_to_the_loss_in_place_is_no_part_of_its_cross_entropy():
    def with_penalty(scores, labels):
        loss = F.cross_entropy(scores, labels)
        loss += 20
        return loss

    report = check(mlp(), targets=torch.randint(10, (48,)), loss=with_penalty)
    assert (report.verdict, report.to_dict()["loss"]["expected"]) == ("pass", None)


def test_a_reentrant_checkpoint_may_return_a_leaf_that_it_made():
    def forward(m, x):
        def block(hidden):
            positions = torch.zeros(64, requires_grad=True)
            return m.body(hidden + positions), positions

        return m.head(checkpoint(block, m.first(x), use_reentrant=True)[0])

    model = Net(forward, first=nn.Linear(64, 64), body=nn.Linear(64, 64), head=nn.Linear(64, 10))
    assert all(parameter["grad_norm"] > 0 for parameter in check(model).to_dict()["parameters"])


@pytest.mark.parametrize("copies", [0, 1500])
def test_units_in_half_precision_are_compared_in_full_only_if_they_repeat(monkeypatch, copies):
    compared, clones = [], weights._clones
    monkeypatch.setattr(weights, "_clones", lambda *args, **kwargs: compared.append(0) or clones(*args, **kwargs))
    weight = torch.randn(16, 6001) / 4
    weight[:, :copies] = weight[:, -1:]
    model = Net(lambda m, x: x @ m.weight, weight=nn.Parameter(weight)).bfloat16()
    report = check(model, torch.randn(4, 16).bfloat16())
    assert (report.structure.parameters["weight"].clones, len(compared)) == (copies / 6000, bool(copies))
