"""A model whose norms and attention are custom kernels is judged as the same model without them."""

import pytest
import torch
from models import Net, check, edited, mlp, rules_of
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint


class Kernel(torch.autograd.Function):
    """As with Triton or a C++ extension, no op shows how its output was filled."""

    @staticmethod
    def forward(context, function, *operands):
        context.function = function
        context.save_for_backward(*operands)
        with torch._C.DisableTorchFunction():
            return function(*operands)

    @staticmethod
    def backward(context, gradient):
        operands = [tensor.detach().requires_grad_() for tensor in context.saved_tensors]
        with torch.enable_grad():
            return None, *torch.autograd.grad(context.function(*operands), operands, gradient)


class FusedNorm(Kernel):
    pass


class FusedAttention(Kernel):
    pass


def normalize(x, gain, shift):
    return F.layer_norm(x, gain.shape, gain, shift)


class Norm(nn.LayerNorm):
    def forward(self, x):
        return FusedNorm.apply(normalize, x, self.weight, self.bias)


def transformer(way):
    def run(kernel, function, *operands):
        return function(*operands) if way == "eager" else kernel.apply(function, *operands)

    def norm(module, x):
        return run(FusedNorm, normalize, x, module.weight, module.bias) if way == "functions" else module(x)

    def forward(m, ids):
        x = norm(m.first, m.table(ids))
        mixed = run(FusedAttention, F.scaled_dot_product_attention, m.query(x), m.key(x), m.value(x))
        x = norm(m.second, x + m.out(mixed))
        return m.head(x + m.down(run(Kernel, lambda gate, up: F.silu(gate) * up, m.gate(x), m.up(x))))

    torch.manual_seed(0)
    parts = {name: nn.Linear(64, 64) for name in ("query", "key", "value", "out", "gate", "up", "down", "head")}
    parts |= {name: (Norm if way == "modules" else nn.LayerNorm)(64) for name in ("first", "second")}
    return Net(forward, table=edited(nn.Embedding(50, 64), "weight", lambda w: w.mul_(0.02)), **parts)


IDS = torch.arange(96).view(8, 12) % 50


@pytest.mark.parametrize("way", ["modules", "functions"])
def test_every_layer_is_judged_with_the_same_figures(way):
    eager, fused = (check(transformer(each), IDS) for each in ("eager", way))
    assert (fused.verdict, fused.structure.judged) == ("pass", len(fused.structure.layers))
    assert fused.skipped.keys() - eager.skipped.keys() == {"attention-saturated"}
    ours, theirs = (
        [figure for at in r.structure.layers if at.role in ("norm", "attention") for figure in (at.std, at.grad_norm)]
        for r in (fused, eager)
    )
    assert ours == pytest.approx(theirs, rel=1e-4)


@pytest.mark.parametrize("way", ["eager", "modules", "functions"])
def test_a_small_gain_is_found(way):
    report = check(edited(transformer(way), "second.weight", lambda w: w.normal_(0, 0.02)), IDS)
    assert (report.causes[0].rule, report.causes[0].where) == ("norm-gain", ("second.weight",))


def test_a_kernel_with_a_bias_is_no_norm():
    def forward(m, x):
        return m.head(Kernel.apply(lambda x, bias: F.gelu(x + bias), m.first(x), m.bias))

    model = Net(forward, first=nn.Linear(64, 64), bias=nn.Parameter(torch.zeros(64)), head=nn.Linear(64, 10))
    assert not rules_of(check(model))


def test_a_norms_epsilon_still_swallows_a_vanished_signal_behind_a_checkpoint():
    def forward(m, x):
        return m.head(m.norm(checkpoint(m.body, m.first(x), use_reentrant=True)))

    model = Net(forward, first=nn.Linear(64, 64), body=mlp(12, scale=0.3)[:-1], norm=Norm(64), head=nn.Linear(64, 10))
    assert check(model).verdict == "fail"


def test_a_frozen_input_of_a_kernel_is_followed():
    def forward(m, x):
        return m.head(Kernel.apply(lambda base, update: F.gelu(base + update), m.base(x), m.up(m.down(x))))

    up = edited(nn.Linear(8, 64, bias=False), "weight", torch.Tensor.zero_)
    base = nn.Linear(64, 64).requires_grad_(False)
    own_apply = vars(torch.autograd.Function)["apply"]
    assert check(Net(forward, base=base, down=nn.Linear(64, 8), up=up, head=nn.Linear(64, 10))).verdict == "pass"
    assert vars(torch.autograd.Function)["apply"] is own_apply
