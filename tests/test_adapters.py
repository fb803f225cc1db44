"""Fine-tuning starts: new parts beside or after loaded weights."""

import copy

import numpy as np
import peft
import pytest
import torch
from models import Net, check, he, loaded, mlp, rules_of, same, snapshot
from torch import nn
from torch.nn import functional as F
from transformers.pytorch_utils import Conv1D

import initcheck
from initcheck.probe.adapters import _ranks_line_up


def sparse(depth=3):
    """Its ReLUs are as quiet as a trained network's, and its rows as uneven."""
    model = mlp(depth, width=128)
    for layer in model[:-1:2]:
        layer.weight.data *= 2 * torch.randn(128, 1).mul(0.4).exp()
        layer.bias.data.normal_(-4, 0.1)
    return model


class Beside(nn.Linear):
    """A frozen weight and its adapter in one module."""

    def __init__(self, base, up_std):
        super().__init__(base.in_features, base.out_features)
        self.weight, self.bias = base.requires_grad_(False).parameters()
        self.down = nn.Parameter(torch.randn(8, self.in_features) / self.in_features**0.5)
        self.up = nn.Parameter(torch.randn(self.out_features, 8) * up_std)

    def forward(self, x):
        return super().forward(x) + x @ self.down.T @ self.up.T * 2


def by_hand(model, up_std=0.0):
    return nn.Sequential(
        *(Beside(part, up_std) if isinstance(part, nn.Linear) else part for part in model[:-1]), model[-1]
    )


def by_peft(model, **options):
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["0", "2", "4"], **options))


def on_128(model, **options):
    return check(model, torch.randn(48, 128), **options)


ADAPTED = {
    "by hand": by_hand,
    "lora": by_peft,
    "dropout": lambda model: by_peft(model, lora_dropout=0.1),
    "dora": lambda model: by_peft(model, use_dora=True),
    "pissa": lambda model: by_peft(model, init_lora_weights="pissa", r=48),
}


@pytest.mark.parametrize("mark", [loaded, copy.deepcopy], ids=["known", "told by its looks"])
@pytest.mark.parametrize("kind", ADAPTED)
def test_an_adapted_layer_is_still_pretrained(kind, mark):
    report = on_128(ADAPTED[kind](mark(sparse())))
    assert max(layer["zeros"] for layer in report.to_dict()["layers"] if layer["kind"] == "ReLU") > 0.8
    assert report.verdict == "pass"


@pytest.mark.parametrize("adapt", [by_hand, by_peft])
def test_the_base_is_blamed_and_not_its_idle_adapter(adapt):
    model = mlp(width=128)
    model[2].bias.data -= 3
    finding = next(finding for finding in on_128(adapt(model)).findings if finding.rule == "dead-relu")
    assert finding.where[0].removesuffix(".base_layer").endswith("2")


def test_an_adapter_that_is_no_no_op():
    model = by_peft(mlp(), init_lora_weights=False)
    assert rules_of(check(model)) == {"active-adapter"}
    assert initcheck.fix(model, torch.randn(48, 64)).after.verdict == "pass"


@pytest.mark.parametrize("mark", [loaded, copy.deepcopy], ids=["known", "told by its looks"])
@pytest.mark.parametrize("up_std", [0.02, 30])
def test_a_hand_written_adapter_that_is_no_no_op(up_std, mark):
    model, inputs = by_hand(mark(sparse(1)), up_std), torch.randn(48, 128)
    layer, base = model[0], F.linear(inputs, model[0].weight, model[0].bias)
    cause = next(cause for cause in check(model, inputs).causes if cause.rule == "active-adapter")
    assert cause.where == ("0.up",)
    assert cause.value == pytest.approx(((layer(inputs) - base).norm() / base.norm()).item(), rel=1e-3)
    initcheck.fix(model, inputs, loss="cross_entropy")
    assert torch.equal(layer(inputs), base)
    assert layer.down.any()


@pytest.mark.parametrize("adapt", [by_hand, by_peft])
def test_a_trained_adapter_is_neither_flagged_nor_reset(adapt):
    model, inputs, labels = adapt(mlp(width=128)), torch.randn(48, 128), torch.randint(10, (48,))
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    for _ in range(5):
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    model = copy.deepcopy(model)
    before, result = snapshot(model), initcheck.fix(model, inputs, loss="cross_entropy")
    assert min(adapter.change for adapter in result.before.structure.adapters) > 1e-3
    assert "active-adapter" not in rules_of(result.before)
    assert same(snapshot(model), before)


@pytest.mark.parametrize("shape", [(16, 2), (64, 8), (1024, 16), (64, 1)])
def test_drawn_adapters_do_not_look_trained(shape):
    random = np.random.default_rng(0)
    assert not any(
        _ranks_line_up([draw(size=shape) for _ in range(n)])
        for draw in (random.normal, random.uniform)
        for n in (1, 40) * 50
    )


@pytest.mark.parametrize(("frozen", "found"), [(True, set()), (False, {"unregistered-parameter"})])
def test_a_weight_that_is_wrapped_anew_is_lost_only_if_it_was_to_train(frozen, found):
    def forward(m, x):
        return m.head(x @ nn.Parameter(m.first.weight.T))

    model = Net(forward, first=he(nn.Linear(64, 64, bias=False)).requires_grad_(not frozen), head=nn.Linear(64, 10))
    assert rules_of(check(model)) & {"unregistered-parameter"} == found


def test_dora_on_transposed_weights():
    model = nn.Sequential(loaded(Conv1D(64, 64)), nn.ReLU(), nn.Linear(64, 10))
    config = peft.LoraConfig(target_modules=["0"], use_dora=True, fan_in_fan_out=True)
    assert check(peft.get_peft_model(model, config)).verdict == "pass"


def test_new_layers_do_not_answer_for_the_scales_of_loaded_ones():
    body = mlp(4, scale=0.6)[:-1]
    assert "activation-drift" in rules_of(check(nn.Sequential(body, mlp(1, scale=0.8))))
    assert check(nn.Sequential(loaded(body), mlp(1, scale=0.8))).verdict == "pass"
    assert "activation-drift" in rules_of(check(nn.Sequential(body, mlp(4, scale=0.6))))


def test_a_second_adapter_is_judged_too():
    model = by_peft(mlp())
    model.add_adapter("next", peft.LoraConfig(target_modules=["2"], init_lora_weights=False))
    model.base_model.set_adapter(["default", "next"])
    assert [cause.where for cause in check(model).causes] == [("base_model.model.2.lora_B.next",)]


@pytest.mark.parametrize(
    "config", [peft.LoraConfig(init_lora_weights="pissa"), peft.HRAConfig()], ids=["pissa", "reflections"]
)
def test_a_start_that_changes_nothing_is_left_alone_inside_another_module(config):
    config.target_modules = ["0", "2"]
    model = Net(lambda m, x: m.inner(x), inner=peft.get_peft_model(loaded(mlp()), config))
    before = snapshot(model)
    assert initcheck.fix(model, torch.randn(48, 64), loss="cross_entropy").before.verdict == "pass"
    assert same(snapshot(model), before)


def test_an_adapter_too_thin_to_tell_is_flagged_and_kept():
    model = by_peft(mlp(), r=1, init_lora_weights=False)
    before, result = snapshot(model), initcheck.fix(model, torch.randn(48, 64), loss="cross_entropy")
    assert "active-adapter" in rules_of(result.before)
    assert same(snapshot(model), before)


def test_a_head_that_trained_with_the_adapters_is_kept():
    model, inputs = by_hand(loaded(mlp(width=128, scale=0.4)[:-1]).append(nn.Linear(128, 3))), torch.randn(24, 128)
    labels, optimizer = torch.arange(24) % 3, torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(40):
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    with torch.no_grad():
        model[-1].weight *= 15
    before = snapshot(model)
    report = initcheck.fix(model, inputs, labels, "cross_entropy").before
    assert any(finding.message.endswith("already fits the labels") for finding in report.findings)
    assert same(snapshot(model), before)


def test_a_frozen_backbone_does_not_vouch_for_the_layers_after_it():
    head = mlp(4, width=128)
    for parameter in head.parameters():
        nn.init.normal_(parameter, std=1e-3)
    report = on_128(nn.Sequential(sparse(6)[:-1].requires_grad_(False), head))
    assert (report.verdict, report.causes[0].where[0]) == ("fail", "1.0.weight")


def test_a_new_gate_or_a_new_layer_before_a_loaded_norm_keeps_the_trained_sparsity():
    def forward(m, x):
        features = m.norm(m.first(x))
        return m.head((features * m.gate(features).sigmoid()).relu())

    norm = loaded(nn.BatchNorm1d(64))
    nn.init.normal_(norm.bias, -1.2, 0.1)
    model = Net(forward, first=nn.Linear(64, 64), norm=norm, gate=nn.Linear(64, 64), head=nn.Linear(64, 10))
    assert "dead-relu" not in rules_of(check(model))
    assert "dead-relu" in rules_of(check(copy.deepcopy(model)))


def pretrained_in(report):
    return {name for name, parameter in report.structure.parameters.items() if parameter.pretrained}


@pytest.mark.parametrize("frozen", [False, True])
def test_a_backbone_is_told_from_new_layers_that_outnumber_it(frozen):
    model = nn.Sequential(sparse(5)[:-1].requires_grad_(not frozen), nn.LayerNorm(128), mlp(12, width=128))
    report = on_128(model)
    assert pretrained_in(report) == {f"0.{name}" for name, _ in model[0].named_parameters()}
    assert report.verdict == "pass"


def test_a_learning_backbone_does_not_vouch_for_the_layers_after_it():
    head = mlp(4, width=128)
    for parameter in head.parameters():
        nn.init.normal_(parameter, std=1e-3)
    report = on_128(nn.Sequential(sparse(6)[:-1], head))
    assert not any(name.startswith("1.") for name in pretrained_in(report))
    assert (report.verdict, report.causes[0].where[0]) == ("fail", "1.0.weight")


@pytest.mark.parametrize(("std", "new"), [(0.1, False), (1.0, True)])
def test_a_head_with_few_rows_is_new_when_it_is_far_too_large(std, new):
    model = nn.Sequential(sparse(6)[:-1], nn.Linear(128, 5))
    nn.init.normal_(model[1].weight, std=std)
    assert ("1.weight" not in pretrained_in(on_128(model))) == new


@pytest.mark.parametrize("new_first", [False, True])
@pytest.mark.parametrize("new_is_weak", [False, True])
def test_the_gradient_is_followed_through_new_and_loaded_layers_apart(new_first, new_is_weak):
    weak, sound = mlp(8, width=128)[:-1], mlp(2, width=128)[:-1]
    for layer in weak[::2]:
        layer.reset_parameters()
    new, old = (weak, loaded(sound)) if new_is_weak else (sound, loaded(weak))
    report = on_128(nn.Sequential(*((new, old) if new_first else (old, new)), nn.Linear(128, 10)))
    severities = [finding.severity for finding in report.findings if finding.rule == "gradient-flow"]
    assert severities == ["fail" if new_is_weak else "note"]
