"""Small models and helpers that several test files use."""

from pathlib import Path

import pytest
import torch
from torch import nn

import initcheck

ROOT = Path(__file__).parents[1]
CONFIGS = ROOT / "configs"
LAYERS = "model: {layers: [{Linear: 32}, ReLU, {Linear: 4}]}\ninput: {shape: [16]}\n"


def he(layer, scale=1.0):
    nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
    layer.weight.data *= scale
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


def mlp(depth=3, activation=nn.ReLU, scale=1.0, norm=None, width=64):
    layers = []
    for _ in range(depth):
        layers += [he(nn.Linear(width, width), scale), *([norm(width)] if norm else []), activation()]
    return nn.Sequential(*layers, nn.Linear(width, 10))


class Net(nn.Module):
    """A model from a forward function `(self, *inputs)` and its parts."""

    def __init__(self, forward, **parts):
        super().__init__()
        self.run = forward
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.run(self, *args, **kwargs)


def residual(*layers):
    return Net(lambda m, x: x + m.branch(x), branch=nn.Sequential(*layers))


def coupled(couplings, x, bounded=lambda scale: scale):
    """A flow of affine couplings: its output, and the log of its change of volume."""
    volume = 0
    for coupling in couplings:
        kept, changed = x.chunk(2, 1)
        scale, shift = coupling(kept).chunk(2, 1)
        scale = bounded(scale)
        x, volume = torch.cat([changed * scale.exp() + shift, kept], 1), volume + scale.sum(1)
    return x, volume


def resnet(blocks=4):
    body = [residual(nn.LayerNorm(64), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64)) for _ in range(blocks)]
    return nn.Sequential(nn.Linear(64, 64), *body, nn.LayerNorm(64), nn.Linear(64, 10))


def encoder(depth=2, **options):
    options = {"batch_first": True, "norm_first": True, **options}
    layers = [nn.TransformerEncoderLayer(64, 4, 128, 0.0, **options) for _ in range(depth)]
    return nn.Sequential(*layers, nn.LayerNorm(64), nn.Linear(64, 10))


def edited(model, name, change):
    with torch.no_grad():
        change(model.state_dict(keep_vars=True)[name])
    return model


def check(model, inputs=None, **options):
    inputs = torch.randn(48, 64) if inputs is None else inputs
    return initcheck.check(model, inputs, **{"loss": "cross_entropy", **options})


def rules_of(report):
    return {finding.rule for finding in report.findings if finding.severity != "note"}


def snapshot(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def same(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def assert_same_figures(report, expected):
    assert report["error"] is None
    assert report["verdict"] == expected["verdict"]
    assert report["loss"]["value"] == pytest.approx(expected["loss"]["value"], rel=1e-5)
    for part in ("layers", "parameters"):
        for ours, theirs in zip(report[part], expected[part], strict=True):
            keys = ("mean", "std", "grad_norm")
            assert ours["name"] == theirs["name"]
            assert [ours[key] or 0 for key in keys] == pytest.approx(
                [theirs[key] or 0 for key in keys], rel=1e-3, abs=1e-6
            )


def _convolutions(depth):
    blocks = [part for _ in range(depth) for part in (nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())]
    return nn.Sequential(*blocks, nn.Flatten(), nn.Linear(8 * 6 * 6, 10)), torch.randn(16, 8, 6, 6)


def _gated(depth):
    model = resnet(depth)
    for block in model[1:-2]:
        nn.init.zeros_(block.branch[-1].weight)
    return model, torch.randn(16, 64)


def _wide_norms(depth):
    body = [residual(nn.LayerNorm(2048), nn.Linear(2048, 16), nn.GELU(), nn.Linear(16, 2048)) for _ in range(depth)]
    return nn.Sequential(*body, nn.Linear(2048, 10)), torch.randn(16, 2048)


def _masked(depth):
    def layer():
        masked = Net(lambda m, x: torch.relu(x @ (m.weight * m.mask)), weight=nn.Parameter(torch.randn(64, 64) / 4))
        masked.register_buffer("mask", torch.rand(64, 64) < 0.5)
        return masked

    body = nn.Sequential(*(layer() for _ in range(depth)), nn.Linear(64, 10))
    return Net(lambda m, x: m.body(x / 127.5 - 1), body=body), 255 * torch.rand(16, 64)


# From a depth to a model and its inputs.
DEEP_MODELS = {
    "mlp": lambda depth: (mlp(depth, width=512), torch.randn(64, 512)),
    "convolutions": _convolutions,
    "encoder": lambda depth: (encoder(depth), torch.randn(4, 9, 64)),
    "gated": _gated,
    "masked": _masked,
    "wide norms": _wide_norms,
}


def loaded(model):
    """As transformers leaves what it loads: marked, and never written."""
    for parameter in model.parameters():
        torch.utils.swap_tensors(parameter, nn.Parameter(parameter.detach().clone(), parameter.requires_grad))
        parameter._is_hf_initialized = True
    return model


def uneven(model):
    """As training leaves the rows."""
    for weight in (parameter for parameter in model.parameters() if parameter.ndim > 1):
        weight.data *= torch.randn(len(weight), 1).mul(0.4).exp()
    return model
