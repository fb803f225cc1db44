"""A head's faults are found under losses for which no formula gives chance."""

import math

import pytest
import torch
from models import Net, check, coupled, edited, mlp, rules_of
from torch import nn
from torch.nn import functional as F

import initcheck

REGRESSIONS = {"l1": F.l1_loss, "huber": F.smooth_l1_loss, "squares": lambda out, y: (out - y).square().mean()}
CLASSIFICATIONS = {
    "gathered": lambda out, y: -out.log_softmax(-1).gather(1, y[:, None]).mean(),
    "divergence": lambda out, y: F.kl_div(out.log_softmax(-1), F.one_hot(y, 10).float(), reduction="batchmean"),
    "weighted later": lambda out, y: F.cross_entropy(out, y, reduction="none").mean(),
}


def biased(value):
    return edited(mlp(), "6.bias", lambda bias: bias.fill_(value))


@pytest.mark.parametrize("name", REGRESSIONS)
def test_a_head_that_is_far_off_fails_and_its_remedy_works(name):
    model, inputs, targets, loss = biased(100), torch.randn(48, 64), torch.randn(48, 10), REGRESSIONS[name]
    (cause,) = check(model, inputs, targets=targets, loss=loss).causes
    assert (cause.rule, cause.severity, cause.where) == ("initial-loss", "fail", ("6",))
    assert cause.value == pytest.approx((loss(model(inputs), targets) / loss(0 * targets, targets)).item())
    exec(cause.fix, {"model": model, "nn": nn})
    assert check(model, inputs, targets=targets, loss=loss).verdict == "pass"


@pytest.mark.parametrize("name", REGRESSIONS)
def test_a_bias_at_the_targets_mean_passes(name):
    report = check(biased(100), targets=100 + torch.randn(48, 10), loss=REGRESSIONS[name])
    assert report.verdict == "pass"
    assert "initial-loss" not in report.skipped


@pytest.mark.parametrize("name", CLASSIFICATIONS)
def test_any_spelling_of_cross_entropy_has_its_chance(name):
    model, inputs, targets = edited(mlp(), "6.weight", nn.init.normal_), torch.randn(48, 64), torch.randint(10, (48,))
    report = check(model, inputs, targets=targets, loss=CLASSIFICATIONS[name])
    assert report.structure.record.loss.silenced.expected == pytest.approx(math.log(10))
    assert "initial-loss" in rules_of(report)
    assert initcheck.fix(model, inputs, targets, CLASSIFICATIONS[name]).after.verdict == "pass"


def test_a_head_that_is_no_module():
    bias = nn.Parameter(torch.full((10,), 50.0))
    model = Net(lambda m, x: F.linear(m.body(x), m.weight, m.bias), body=mlp()[:-1], weight=mlp()[-1].weight, bias=bias)
    assert check(model, targets=torch.randn(48, 10), loss=F.l1_loss).verdict == "fail"


def test_a_dot_product_of_default_embeddings_fails_a_ranking_loss_and_is_repaired():
    def forward(m, user, liked, other):
        return (m.users(user) * (m.items(liked) - m.items(other))).sum(1)

    model = Net(forward, users=nn.Embedding(100, 64), items=nn.Embedding(100, 64))
    recipe = initcheck.fix(model, tuple(torch.randint(100, (3, 128))), None, lambda out, _: -F.logsigmoid(out).mean())
    assert recipe.before.structure.record.loss.silenced.expected == pytest.approx(math.log(2))
    assert (recipe.before.verdict, recipe.after.verdict) == ("fail", "pass")


def test_a_loss_inside_the_model_is_judged_too():
    model = Net(lambda m, x: m.body(x), body=biased(-50))
    assert check(model, loss=None, step=lambda m, x: (m(x) - x[:, :10]).abs().mean()).verdict == "fail"


@pytest.mark.parametrize(
    "loss",
    [lambda out, _: out.square().mean(), lambda out, _: torch.distributions.Normal(0, out.abs()).entropy().mean()],
)
def test_a_loss_that_zeros_trivialize_or_break_is_skipped(loss):
    assert "initial-loss" in check(biased(100), loss=loss).skipped


def test_a_somewhat_large_head_only_warns_where_zero_suits_the_targets():
    model = edited(mlp(), "6.weight", lambda weight: nn.init.normal_(weight, std=0.5))
    report = check(model, targets=0.2 * torch.randn(48, 10), loss=F.l1_loss)
    assert 5 < report.causes[0].value < 100
    assert report.verdict == "warn"


def test_weights_that_are_too_small_do_not_explain_a_large_loss():
    model = edited(mlp(scale=0.4), "6.bias", lambda bias: bias.fill_(100))
    report = check(model, targets=torch.randn(48, 10), loss=F.l1_loss)
    assert {cause.rule: cause.severity for cause in report.causes} == {
        "initial-loss": "fail",
        "scheme-mismatch": "warn",
    }


def test_a_large_hidden_layer_does_not_count_behind_a_small_head():
    model = edited(mlp(scale=2), "6.weight", lambda weight: weight.mul_(0.2))
    assert "initial-loss" in check(model, loss=lambda out, _: out.square().mean()).skipped


def test_a_batch_that_meets_its_margins_only_warns():
    report = check(mlp(), loss=lambda out, _: (out - 100).relu().mean())
    assert [(cause.rule, cause.severity) for cause in report.causes] == [("zero-gradient", "warn")]


@pytest.mark.parametrize(("std", "verdict"), [(2, "warn"), (8, "fail")])
def test_a_head_that_rises_from_small_features_is_judged_by_where_it_ends(std, verdict):
    model = edited(mlp(), "6.weight", lambda weight: nn.init.normal_(weight, std=std))
    report = check(model, 0.15 * torch.randn(48, 64), loss=None)
    assert (report.verdict, report.causes[0].where[0].partition(".")[0]) == (verdict, "6")


def test_a_usual_head_costs_no_extra_pass():
    calls = []
    model = Net(lambda m, x: calls.append(1) or m.body(x), body=mlp())
    assert "initial-loss" in check(model, targets=0.01 * torch.randn(48, 10), loss=F.l1_loss).skipped
    assert calls == [1]


def flow(std):
    def forward(m, x):
        x, log_volume = coupled(m.nets, x, lambda scale: scale.clamp(-3, 3))
        return x.square().sum(1) / 2 - log_volume

    nets = nn.ModuleList(
        nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 4)) for _ in range(3)
    )
    for weight in [p for p in nets.parameters() if p.ndim > 1] if std else ():
        nn.init.normal_(weight, std=std)
    return Net(forward, nets=nets), torch.randn(32, 4), None, lambda out, _: out.mean()


def test_a_flow_that_explodes_fails_and_is_repaired():
    assert initcheck.check(*flow(None)).verdict == "pass"
    model, inputs, _, loss = broken = flow(1.0)
    recipe = initcheck.fix(*broken)
    assert (recipe.before.verdict, recipe.after.verdict) == ("fail", "pass")
    assert loss(model(inputs), None) < 10  # the identity map has 2


@pytest.mark.parametrize(("bias", "verdict"), [(0, "pass"), (-8, "fail")])
def test_a_spread_that_starts_far_too_small(bias, verdict):
    model = Net(lambda m, x: (m.mean(x), F.softplus(m.spread(x))), mean=mlp(1), spread=nn.Linear(64, 10))
    model.spread.bias.data.fill_(bias)
    loss = lambda out, y: -torch.distributions.Normal(*out).log_prob(y).mean()  # noqa: E731
    assert check(model, targets=torch.randn(48, 10), loss=loss).verdict == verdict
