"""Steps without weights round a network, and loops over it, leave its verdict as it is."""

import pytest
import torch
from models import Net, check, edited, he, mlp, residual, rules_of
from torch import nn


def network(depth=6, scale=1.0, last=1.0):
    model = mlp(depth, scale=scale)
    model[-1] = he(nn.Linear(64, 64), last / 4)
    return model


def rescaled(m, x):
    mean, std = x.mean(1, keepdim=True), x.std(1, keepdim=True)
    return m.f((x - mean) / std) * std + mean


def masked_mean(m, x):
    mask = (x.abs().sum(-1, keepdim=True) > 0).float()
    return m.head((m.f(x) * mask).sum(1, keepdim=True) / mask.sum(1, keepdim=True))


NETWORKS = {
    "sound": ("pass", network),
    "zero last layer": ("pass", lambda: network(last=0)),
    "small last layer": ("pass", lambda: network(last=1e-3)),
    "vanishing": ("fail", lambda: network(20, 0.5)),
    "one small layer": ("fail", lambda: edited(network(), "2.weight", lambda w: w.mul_(0.01))),
    "equal units": ("fail", lambda: edited(network(), "2.weight", lambda w: w.fill_(0.02))),
}
WRAPPERS = {
    "alone": lambda m, x: m.f(x),
    "skip": lambda m, x: x + m.f(x),
    "gate": lambda m, x: x * m.f(x).sigmoid(),
    "gated by another": lambda m, x: m.f(x) * m.other(x).sigmoid(),
    "rescaled": rescaled,
    "inpainting": lambda m, x: torch.where(x > 1, x, m.f(x)),
    "mirrored": lambda m, x: (m.f(x) + m.f(x.flip(1)).flip(1)) / 2,
    "stacked with another": lambda m, x: torch.stack([m.f(x), m.other(x)], 1),
    "sample by sample": lambda m, x: torch.stack([m.f(sample) for sample in x]),
}
BEFORE_A_HEAD = {
    "masked mean": masked_mean,
    "masked fill": lambda m, x: m.head(m.f(x).masked_fill((x == 0).all(-1, keepdim=True), 0)),
    "weighted": lambda m, x: m.head(m.f(x) * x.std(1, keepdim=True)),
    "last step": lambda m, x: m.head(m.f(x)[torch.arange(len(x)), x.any(-1).sum(1) - 1]),
    "neighbours": lambda m, x: m.head(m.f(x).gather(1, x.topk(9, 1).indices)),
    "frame by frame": lambda m, x: m.head(torch.stack([m.f(frame) for frame in x.unbind(1)], 1)),
    "pair": lambda m, x: m.head(m.f(x[:, 0]) - m.f(x[:, 1])),
}


def check_on_sequences(model):
    return check(model, torch.randn(16, 9, 64), loss=None)


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("name", NETWORKS)
def test_a_wrapped_network_is_judged_as_it_is_alone(name, wrapper):
    verdict, build = NETWORKS[name]
    assert (
        check_on_sequences(Net(WRAPPERS[wrapper], f=build(), other=network().requires_grad_(False))).verdict == verdict
    )


@pytest.mark.parametrize("wrapper", BEFORE_A_HEAD)
@pytest.mark.parametrize("name", ["sound", "vanishing", "one small layer", "equal units"])
def test_so_is_one_before_a_head(name, wrapper):
    verdict, build = NETWORKS[name]
    model = Net(BEFORE_A_HEAD[wrapper], f=build()[:-1], head=nn.Linear(64, 10))
    assert check_on_sequences(model).verdict == verdict


def with_features(m, x):
    return [x := layer(x) for layer in m.f]


@pytest.mark.parametrize("name", NETWORKS)
def test_so_is_one_that_returns_every_layers_output(name):
    verdict, build = NETWORKS[name]
    assert check_on_sequences(Net(with_features, f=build())).verdict == verdict


def test_a_term_of_the_loss_on_a_hidden_layer_is_no_explosion():
    def loss(outputs, _):
        return 1e4 * outputs[3].square().mean() + outputs[-1].square().mean()

    assert check(Net(with_features, f=network()), loss=loss).verdict == "pass"


@pytest.mark.parametrize("attached", [False, True], ids=["returned", "in the loss"])
def test_what_is_read_inside_the_blocks_leaves_the_stream_whole(attached):
    def forward(m, x):
        x, choices = m.stem(x), []
        for block in m.blocks:
            choices.append(block.router(x).softmax(-1))
            x = x + block.expert(x) * choices[-1][..., :1] / 30
        scores = m.head(x)
        return scores.square().mean() + sum(c.square().mean() for c in choices) if attached else (scores, choices)

    blocks = nn.ModuleList(Net(None, router=nn.Linear(64, 8), expert=network(1)) for _ in range(4))
    report = check_on_sequences(Net(forward, stem=nn.Linear(64, 64), blocks=blocks, head=nn.Linear(64, 10)))
    assert report.verdict == "pass"
    on_main = [layer["kind"] for layer in report.to_dict()["layers"] if layer["main_path"]]
    assert on_main[:7] == ["input", "Linear", "add", "add", "add", "add", "Linear"]


def test_a_masked_signal_is_compared_with_the_signal_and_not_the_mask():
    def separate(m, x):
        signal = m.encode(x)
        return torch.stack([m.decode(signal * mask) for mask in m.masks(signal).relu().chunk(2, -1)], 1)

    masks = nn.Sequential(nn.LayerNorm(64), he(nn.Linear(64, 128)))
    model = Net(separate, encode=he(nn.Linear(64, 64)), masks=masks, decode=nn.Linear(64, 64))
    assert check(model, torch.randn(48, 64) / 20, loss=None).verdict != "fail"


def test_a_short_branch_may_start_small_on_purpose():
    assert check_on_sequences(residual(network(1, scale=0.01, last=0.01))).verdict != "fail"


def test_a_softmax_may_share_out_its_input():
    model = nn.Sequential(he(nn.Linear(64, 512)), nn.Softmax(-1), nn.Linear(512, 10))
    assert "activation-jump" not in rules_of(check(model))


@pytest.mark.parametrize(
    "build",
    [
        lambda weak: Net(lambda m, x: m.f(x) + m.wide(x), f=weak, wide=nn.Linear(64, 64)),
        lambda weak: nn.Sequential(residual(weak), residual(network())),
        lambda weak: nn.Sequential(residual(network()), residual(weak)),
        lambda weak: nn.Sequential(residual(weak), nn.Linear(64, 10)),
    ],
    ids=["beside a layer", "first block", "last block", "before a head"],
)
def test_a_weak_branch_only_warns_where_other_weights_can_learn(build):
    assert check_on_sequences(build(network(20, 0.5))).verdict == "warn"


def test_a_recurrence_written_out_is_not_judged_as_a_deep_stack():
    def forward(m, x):
        state = x.new_zeros(len(x), 64)
        for step in x.unbind(1):
            state = (m.enter(step) + m.again(state)).tanh()
        return m.head(state)

    model = Net(forward, enter=nn.Linear(64, 64), again=nn.Linear(64, 64), head=nn.Linear(64, 10))
    report = check(model, torch.randn(16, 30, 64))
    assert report.verdict != "fail"
    assert rules_of(report) <= {"gradient-flow"}
