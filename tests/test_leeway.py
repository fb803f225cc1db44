"""Starts that cross a failing threshold by design, each beside a twin that crosses it by a fault."""

import pytest
import torch
from models import Net, check, he
from torch import nn


def severity_of(rule, report):
    return next(finding.severity for finding in report.findings if finding.rule == rule)


@pytest.mark.parametrize(("power", "shift", "severity"), [(8, 0.0, "warn"), (1, -1.3, "fail")])
def test_a_relu_whose_centred_input_is_skewed(power, shift, severity):
    norm = nn.BatchNorm1d(512)
    nn.init.constant_(norm.bias, shift)
    model = Net(
        lambda m, x: m.head(m.norm(m.first(x) ** power).relu()),
        first=he(nn.Linear(64, 512)),
        norm=norm,
        head=nn.Linear(512, 10),
    )
    assert severity_of("dead-relu", check(model, torch.randn(256, 64))) == severity


@pytest.mark.parametrize(("scale", "severity"), [(1, "warn"), (0.01, "fail")])
def test_a_class_token_that_joins_late(scale, severity):
    def forward(m, x):
        patches = m.second(m.first(x).relu())
        tokens = torch.cat([m.token.expand(len(x), 1, -1), patches], 1)
        tokens = tokens + scale * m.attention(tokens, tokens, tokens)[0]
        return m.head(m.norm(tokens)[:, 0])

    model = Net(
        forward,
        first=he(nn.Linear(64, 64)),
        second=he(nn.Linear(64, 64), 0.7),
        token=nn.Parameter(torch.randn(1, 1, 64)),
        attention=nn.MultiheadAttention(64, 4, batch_first=True),
        norm=nn.LayerNorm(64),
        head=nn.Linear(64, 10),
    )
    assert severity_of("gradient-flow", check(model, torch.randn(2, 3000, 64))) == severity
