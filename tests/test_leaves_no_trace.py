"""`check` leaves the caller's model and random state as it found them."""

import gc
import random

import numpy as np
import pytest
import torch
from models import Net, check, edited, mlp, resnet, same, snapshot
from torch import nn

import initcheck
from initcheck.probe.calibrate import calibrate
from initcheck.probe.task import Task


def restless(fail=False):
    """It changes all that a forward pass can change."""

    def forward(m, ids):
        m.calls += 1
        m.count = m.count + 1
        m.scale.data.mul_(1.5)
        nn.init.uniform_(m.scale, 1, 1.1)
        m.seen.add_(1)
        m.made = nn.Identity()
        m.body[0].bias.requires_grad_(False)
        ids += 0
        x = m.body(m.embed(ids)) * m.scale * (1 + 0.01 * random.random() + 0.01 * np.random.rand())
        if fail:
            raise ValueError("late")
        return x

    body = edited(mlp(norm=nn.BatchNorm1d), "9.weight", nn.init.zeros_).insert(9, nn.Dropout(0.1))
    nn.utils.parametrizations.spectral_norm(body[0])
    model = Net(forward, embed=nn.Embedding(20, 64, max_norm=1), body=body, scale=nn.Parameter(torch.ones(10)), calls=0)
    model.seen = torch.zeros(())
    model.register_buffer("count", torch.zeros(()))
    return model


def everything(model):
    hooks = [(len(m._forward_hooks), len(m._forward_pre_hooks)) for m in model.modules()]
    hooks += [len(p._post_accumulate_grad_hooks or ()) + len(p._backward_hooks or ()) for p in model.parameters()]
    grads = [(id(p.grad), p.requires_grad) for p in model.parameters()]
    chance = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()
    return hooks, grads, [m.training for m in model.modules()], model.calls, model.seen.item(), chance, gc.isenabled()


@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.parametrize("fail", [False, True])
def test_nothing_changes(fail, steps):
    model, ids = restless(fail).eval(), torch.randint(20, (32,))
    model.body[1].train()
    model.embed.weight.grad = torch.ones(20, 64)
    model.body[3].weight.register_post_accumulate_grad_hook(lambda p: p.data.zero_() and None)
    weights, state = snapshot(model), everything(model)
    if fail:
        with pytest.raises(initcheck.InitcheckError, match="late"):
            check(model, ids, steps=steps)
    else:
        assert check(model, ids, steps=steps).structure.record.gates == ("body.10.weight",)
    assert everything(model) == state
    assert same(snapshot(model), weights)
    assert torch.equal(model.embed.weight.grad, torch.ones(20, 64))


@pytest.mark.parametrize("lazy", [False, True])
def test_the_extra_passes_leave_weights_that_forward_writes(lazy):
    def forward(m, ids):
        m.body[0].weight.data[:8].mul_(0.9)
        m.body[2].weight.data = m.body[2].weight.data.clamp(-0.1, 0.1)
        x = m.embed(ids)
        return m.head(m.body(x - x.mean(0)))

    kept = {"embed": nn.Embedding(20, 64, max_norm=1), "body": mlp()}
    model, ids = Net(forward, **kept, head=nn.LazyLinear(10) if lazy else nn.Identity()), torch.randint(20, (32,))
    before = snapshot(nn.ModuleDict(kept))
    assert check(model, ids).structure.record.leak
    assert calibrate(model, Task((ids,)), {"body.0": 1.0})
    assert same(snapshot(nn.ModuleDict(kept)), before)


def test_silencing_a_lookup_that_is_a_view_spares_its_table():
    table = nn.Parameter(torch.randn(20, 64))
    model = Net(lambda m, ids: m.table[ids] @ m.table[ids[0]].tanh() + m.table[ids[0]].sum(), table=table)
    before = snapshot(model)
    report = check(model, torch.randint(20, (32,)), loss=lambda out, _: (out - 1).abs().mean())
    assert report.structure.record.loss.silenced
    assert same(snapshot(model), before)


def test_inputs_and_a_loss_with_parameters_are_untouched():
    inputs, scale = torch.randn(8, 64, requires_grad=True), nn.Parameter(torch.ones(()))
    before = inputs.detach().clone()
    check(nn.Sequential(nn.ReLU(inplace=True), mlp()), inputs, loss=lambda out, _: (scale * out).square().mean())
    assert torch.equal(inputs, before)
    assert inputs.grad is None
    assert scale.grad is None


def test_a_network_inside_the_loss_keeps_its_statistics():
    before = snapshot(critic := nn.BatchNorm1d(10))
    check(mlp(), loss=lambda out, _: critic(out).abs().mean())
    assert same(snapshot(critic), before)


def test_a_pending_graph_survives_the_opening_of_a_gate():
    model = edited(mlp(), "6.weight", nn.init.zeros_)
    loss = model(torch.randn(4, 64)).sum()
    check(model)
    loss.backward()
    assert model[6].weight.grad.any()


def test_building_restores_the_deterministic_switch():
    check(resnet)
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_the_callers_grad_mode_does_not_matter(context):
    model, inputs = mlp(), torch.randn(32, 64)
    with context():
        inside = check(model, inputs)
    assert inside.to_dict() == check(model, inputs).to_dict()


def test_a_start_from_the_data_is_still_to_come_after_lazy_modules_are_shaped():
    def forward(m, x):
        if not m.started:
            m.shift.data.copy_(-x.mean(0))
            m.started = True
        return x + m.shift

    model = nn.Sequential(nn.LazyLinear(64), Net(forward, shift=nn.Parameter(torch.zeros(64)), started=False), mlp())
    check(model)
    assert not model[1].started
    assert not model[1].shift.any()


def test_lazy_modules_stay_materialized_with_fresh_statistics():
    model = nn.Sequential(nn.LazyLinear(64), nn.LazyBatchNorm1d(), nn.ReLU(), nn.LazyLinear(10))
    assert check(model).verdict == "pass"
    assert model[0].weight.shape == (64, 64)
    assert model.training
    assert not model[1].running_mean.any()
