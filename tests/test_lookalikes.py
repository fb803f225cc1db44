"""Designs that look like a fault and are none, each beside a twin that has one."""

import math

import pytest
import torch
from models import Net, check, coupled, edited, encoder, he, mlp, residual, rules_of
from test_rules import SEQUENCES, written_out_attention, zero
from torch import nn
from torch.nn import functional as F

import initcheck


def failures(report):
    return {finding.rule for finding in report.findings if finding.severity == "fail"}


def flow(zeroed):
    def coupling():
        return zero(nn.Sequential(he(nn.Linear(32, 64)), nn.ReLU(), nn.Linear(64, 64, bias=False)), zeroed)

    model = Net(lambda m, x: coupled(m.couplings, x), couplings=nn.ModuleList(coupling() for _ in range(4)))
    return check(model, loss=lambda result, _: (result[0].square().sum(1) / 2 - result[1]).mean())


def test_a_coupling_may_end_in_zeros_but_not_begin_with_them():
    assert flow("2.weight").verdict == "pass"
    assert flow("0.weight").verdict == "fail"


def test_a_second_input_may_enter_through_zeros():
    def forward(m, x, hint):
        first = m.first(x)
        return m.rest(first + m.adapter(first + m.hint(hint)))

    hint = zero(nn.Sequential(*mlp(2)[:-1], nn.Linear(64, 64)), "4.weight")
    model = Net(forward, first=nn.Linear(64, 64), hint=hint, adapter=zero(nn.Linear(64, 64), "weight"), rest=mlp())
    assert check(model, (torch.randn(48, 64), torch.randn(48, 64))).verdict == "pass"


def test_a_zero_head_may_also_feed_another_head():
    def forward(m, x):
        return (box := m.box(m.body(x))), m.quality(box.softmax(1))

    model = Net(forward, body=mlp()[:-1], box=zero(nn.Linear(64, 10), "weight", "bias"), quality=nn.Linear(10, 1))
    assert not failures(check(model, loss=None))


def test_a_zero_layer_that_nothing_goes_round_fails_although_it_opens():
    report = check(zero(mlp(activation=nn.Tanh), "2.weight"))
    assert "2.weight" in report.structure.record.gates
    assert (report.causes[0].rule, report.verdict) == ("symmetry", "fail")


def test_gates_that_change_the_route_are_still_judged_open():
    def forward(m, x):
        scores = m.body(x)
        return scores + m.side(x).tanh() if scores.std() > 0 else scores

    report = check(Net(forward, body=zero(mlp(10, scale=0.5), "20.weight", "20.bias"), side=nn.Linear(64, 10)))
    assert "gradient-flow" in failures(report)


@pytest.mark.parametrize("normalize", [F.normalize, lambda x: x / x.norm(dim=1, keepdim=True)])
def test_features_of_unit_length_are_no_jump(normalize):
    parts = {"body": mlp(width=512)[:-2], "head": he(nn.Linear(512, 10))}
    assert not failures(check(Net(lambda m, x: m.head(normalize(m.body(x))), **parts), torch.randn(48, 512)))


@pytest.mark.parametrize(("second", "fails"), [(torch.cos, False), (torch.relu, True)])
def test_large_angles_may_feed_a_sine_and_a_cosine(second, fails):
    def forward(m, x):
        angles = x @ m.frequencies * 6.28
        return m.rest(torch.cat([angles.sin(), second(angles)], 1))

    model = Net(forward, frequencies=nn.Parameter(torch.randn(2, 32) * 3, requires_grad=False), rest=mlp())
    assert ("activation-jump" in failures(check(model, torch.randn(48, 2)))) == fails


@pytest.mark.parametrize(("size", "fails"), [(1e-4, False), (0, True)])
def test_small_tables_set_the_scale_of_the_layer_that_reads_them(size, fails):
    def forward(m, x):
        places = [x[:, :1].abs() * 9 * n for n in range(1, 5)]
        found = [table(at[:, 0].long() % 99) * at.frac() for at, table in zip(places, m.tables, strict=True)]
        return m.rest(torch.cat(found, 1))

    tables = nn.ModuleList(edited(nn.Embedding(99, 16), "weight", lambda w: w.uniform_(-size, size)) for _ in range(4))
    assert bool(failures(check(Net(forward, tables=tables, rest=mlp())))) == fails


def test_a_rise_that_stays_small_is_a_note():
    table = edited(nn.Embedding(99, 64), "weight", lambda w: w.mul_(1e-3))
    model = nn.Sequential(table, he(nn.Linear(64, 64), 15), mlp())
    jumps = [f for f in check(model, torch.arange(48)).findings if f.rule == "activation-jump"]
    assert [(jump.severity, jump.value > 10) for jump in jumps] == [("note", True)]


@pytest.mark.parametrize(("divisor", "warns"), [(64, False), (1, True)])
def test_a_readout_may_be_large_if_its_input_is_divided(divisor, warns):
    head = edited(nn.Linear(64, 64), "weight", nn.init.normal_)
    report = check(Net(lambda m, x: m.head(m.body(x) / divisor), body=mlp()[:-1], head=head))
    assert ("weight-scale" in rules_of(report)) == warns


@pytest.mark.parametrize(("outputs", "warns"), [(1, False), (8, True)])
def test_a_single_unit_may_sum_its_inputs(outputs, warns):
    head = edited(nn.Linear(64, outputs), "weight", lambda w: w.normal_(0.02, 0.001))
    assert ("weight-mean" in rules_of(check(nn.Sequential(mlp()[:-1], head), loss="mse"))) == warns


@pytest.mark.parametrize(("scale", "verdict"), [(1, "pass"), (0.3, "fail")])
def test_one_network_on_two_views_of_an_input_is_the_main_path(scale, verdict):
    model = Net(lambda m, x: (m.body(x), m.body(x.flip(1))), body=mlp(8, scale=scale))
    assert check(model, loss=lambda views, _: sum(view.square().mean() for view in views)).verdict == verdict


@pytest.mark.parametrize(("temperature", "fails"), [(1 / 0.07, False), (math.exp(1 / 0.07), True)])
def test_a_cross_entropy_within_a_custom_loss_is_held_to_its_chance(temperature, fails):
    def loss(scores, _):
        return (F.cross_entropy(scores, torch.arange(48)) + F.cross_entropy(scores.T, torch.arange(48))) / 2

    def forward(m, x):
        return temperature * F.normalize(m.left(x)) @ F.normalize(m.right(x)).T

    report = check(Net(forward, left=nn.Linear(64, 64), right=nn.Linear(64, 64)), loss=loss)
    assert ("initial-loss" in failures(report), "initial-loss" in report.skipped) == (fails, not fails)
    assert not any("weight" in cause.fix for cause in report.causes)  # the norm would undo that


def test_a_high_loss_is_blamed_on_the_largest_term_of_the_output():
    wide = edited(nn.Linear(64, 10), "weight", lambda w: w.mul_(40))
    report = check(Net(lambda m, x: m.wide(x) + m.deep(x), wide=wide, deep=mlp()))
    assert [f.where for f in report.findings if f.rule == "initial-loss"] == [("wide",)]


@pytest.mark.parametrize(("std", "warns"), [(0.02, False), (0, True)])
def test_learned_queries_must_start_apart(std, warns):
    def forward(m, x):
        queries = m.queries.expand(len(x), -1, -1)
        return m.rest(queries + m.attend(queries, x, x)[0]).mean(1)

    attend = nn.MultiheadAttention(64, 4, batch_first=True)
    model = Net(forward, queries=nn.Parameter(torch.randn(8, 64) * std), attend=attend, rest=encoder(1))
    assert ("symmetry" in rules_of(check(model, **SEQUENCES))) == warns


@pytest.mark.parametrize("closed", [[], ["0.self_attn.out_proj.weight", "0.linear2.weight"]], ids=["open", "gated"])
def test_zero_positions_get_different_gradients(closed):
    rest = zero(encoder(1), *closed)
    del rest[1]
    model = Net(lambda m, x: m.rest(x + m.places).mean(1), places=nn.Parameter(torch.zeros(40, 64)), rest=rest)
    assert "symmetry" not in rules_of(check(model, **SEQUENCES))


def test_attention_in_the_root_module_is_blamed_on_its_queries():
    assert check(written_out_attention(8), **SEQUENCES).causes[0].where == ("q",)


def test_a_prior_needs_a_bias_to_hold_it():
    report = check(nn.Sequential(mlp()[:-1], nn.Linear(64, 10, bias=False)), class_prior=[99] + [1] * 9)
    assert [f.fix.startswith("add a bias") for f in report.findings if f.rule == "class-prior"] == [True]


@pytest.mark.parametrize(("depth", "verdict"), [(2, "pass"), (7, "warn"), (14, "fail")])
def test_a_path_that_joins_through_zeros_is_still_judged(depth, verdict):
    side = zero(
        nn.Sequential(*mlp(depth, scale=0.4 if depth > 2 else 1)[:-1], nn.Linear(64, 64)), f"{2 * depth}.weight"
    )
    model = Net(lambda m, x, hint: m.rest(torch.cat([x, m.side(hint)], 1)), side=side, rest=mlp(width=128))
    report = check(model, (torch.randn(48, 64), torch.randn(48, 64)), thresholds={"activation_drift": 1e4})
    assert report.verdict == verdict


@pytest.mark.parametrize(("between", "fails"), [(nn.Identity, False), (nn.Tanh, True)])
def test_a_zero_layer_is_a_head_if_all_after_it_is_linear(between, fails):
    model = nn.Sequential(mlp()[:-1], zero(nn.Linear(64, 10), "weight", "bias"), between(), nn.Linear(10, 10))
    assert ("symmetry" in failures(check(model))) == fails


@pytest.mark.parametrize(("shift", "severity"), [(-3, "note"), (-8, "fail")])
def test_gates_written_by_hand_may_shrink_their_cell_but_not_shut_it(shift, severity):
    def forward(m, x):
        gate, cell = m.both(x).chunk(2, 1)
        return m.rest((gate + shift).sigmoid() * cell.tanh())

    report = check(Net(forward, both=nn.Linear(64, 128), rest=mlp()))
    assert [f.severity for f in report.findings if "at mul()" in f.message] == [severity]


def test_a_sum_over_a_set_only_warns():
    model = Net(lambda m, x: m.head(m.body(x).sum(1)), body=mlp()[:-1], head=he(nn.Linear(64, 10), 0.02))
    assert [f.severity for f in check(model, **SEQUENCES).findings if "sum()" in f.message][:1] == ["warn"]


@pytest.mark.parametrize(("scale", "warns"), [(1, False), (4, True)])
def test_branches_that_drown_the_stream_warn_behind_a_norm_too(scale, warns):
    blocks = [residual(he(nn.Linear(64, 64), scale * 0.5)) for _ in range(6)]
    report = check(nn.Sequential(nn.Linear(64, 64), *blocks, nn.LayerNorm(64), nn.ReLU(), nn.Linear(64, 10)))
    assert ("activation-drift" in rules_of(report)) == warns


def test_small_weights_before_a_norm_explain_no_high_loss():
    model = edited(mlp(scale=0.015, norm=nn.BatchNorm1d), "9.weight", lambda w: w.mul_(50))
    assert [(cause.severity, cause.where[0]) for cause in check(model).causes] == [
        ("fail", "9.weight"),
        ("warn", "0.weight"),
    ]


@pytest.mark.parametrize(("learned", "severity"), [(False, "warn"), (True, "fail")])
def test_a_margin_loss_starts_high_by_design(learned, severity):
    def forward(m, x):
        return F.linear(F.normalize(m.body(x)), F.normalize(m.centres)) * m.scale

    scale = nn.Parameter(torch.tensor(128.0)) if learned else 128
    report = check(Net(forward, body=mlp()[:-2], centres=nn.Parameter(torch.randn(10, 64)), scale=scale))
    assert [(cause.rule, cause.severity) for cause in report.causes] == [("initial-loss", severity)]


LABELS = torch.arange(48) % 10
SOUND_LOSSES = {
    "summed the old way": lambda scores: F.cross_entropy(scores, LABELS, size_average=False),
    "not reduced the old way": lambda scores: F.cross_entropy(scores, LABELS, reduce=False).max(),
    "eight labels a sample": lambda scores: F.cross_entropy(scores, (torch.rand(48, 10) < 0.8).float()),
    "no labels": lambda scores: F.cross_entropy(scores, torch.zeros(48, 10)) + scores.square().mean(),
    "signed weights": lambda scores: F.cross_entropy(scores, torch.tensor([1.0, -1] * 5).expand(48, 10) + 1e-4),
    "a slight term": lambda scores: scores.square().mean() + 1e-3 * F.cross_entropy(50 * scores, LABELS),
    "targets of zero": lambda scores: F.mse_loss(scores, torch.zeros(48, 10)),
    "positives apart": lambda scores: 2 * F.binary_cross_entropy_with_logits(scores - 4.6, torch.ones(48, 10)),
}


@pytest.mark.filterwarnings("ignore:size_average and reduce")
@pytest.mark.parametrize("loss", SOUND_LOSSES.values(), ids=SOUND_LOSSES)
def test_a_loss_is_held_only_to_its_own_chance(loss):
    assert check(mlp(), loss=lambda scores, _: loss(scores)).verdict == "pass"


def test_the_scale_of_cosines_may_come_before_the_product():
    def forward(m, x):
        return 30 * F.normalize(m.body(x)) @ F.normalize(m.centres).T

    assert not failures(check(Net(forward, body=mlp()[:-2], centres=nn.Parameter(torch.randn(10, 64)))))


@pytest.mark.parametrize(("bend", "fails"), [(lambda z: torch.cat([z.cos(), z.sin()], 1), False), (torch.clone, True)])
def test_a_small_phase_is_judged_by_its_features(bend, fails):
    head = mlp(width=128 - 64 * fails)
    model = Net(lambda m, x: m.head(bend(x * m.rates)), rates=nn.Parameter(torch.randn(64) / 20), head=head)
    assert ("activation-jump" in failures(check(model))) == fails


def test_patches_that_reach_a_class_token_only_through_gates():
    def forward(m, x):
        x = torch.cat([m.token.expand(len(x), 1, 64), m.patch(x)], 1)
        for block, gain in zip(m.blocks, m.gains, strict=True):
            normed = F.layer_norm(x, (64,))
            x = x + gain * block(normed, normed, normed)[0]
        return m.head(F.layer_norm(x[:, 0], (64,)))

    blocks = nn.ModuleList(nn.MultiheadAttention(64, 4, batch_first=True) for _ in range(2))
    gains = nn.ParameterList(torch.full((64,), 1e-5) for _ in blocks)
    token = nn.Parameter(torch.randn(64))
    model = Net(forward, token=token, patch=nn.Linear(64, 64), blocks=blocks, gains=gains, head=nn.Linear(64, 10))
    report = check(model, torch.randn(6, 200, 64))
    assert "gradient-flow" in rules_of(report)
    assert not failures(report)


def table(std):
    return edited(nn.Embedding(100, 64), "weight", lambda w: w.mul_(std))


@pytest.mark.parametrize(("std", "verdict"), [(0.02, "pass"), (1.0, "warn")])
def test_a_position_table_may_not_drown_the_tokens(std, verdict):
    def forward(m, ids):
        return m.body(F.layer_norm(m.tokens(ids) + m.places(torch.arange(16)), (64,)))

    model, ids = Net(forward, tokens=table(0.02), places=table(std), body=mlp()), torch.randint(100, (8, 16))
    assert check(model, ids).verdict == verdict
    assert initcheck.fix(model, ids, loss="cross_entropy").after.verdict == "pass"


def test_a_table_that_is_indexed_by_hand_is_an_embedding():
    model = Net(lambda m, ids: m.body(m.rows[ids]), rows=nn.Parameter(torch.randn(100, 64) * 9), body=mlp())
    report = check(model, torch.randint(100, (48,)))
    assert (report.causes[0].rule, report.causes[0].where) == ("weight-scale", ("rows",))


def test_a_tiny_table_is_blamed_and_not_the_sound_layer_after_it():
    model = nn.Sequential(table(1e-4), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10), nn.LayerNorm(10))
    (lost,) = (f for f in check(model, torch.arange(48)).findings if f.rule == "signal-lost")
    assert lost.where == ("0",)
    assert "'0.weight'" in lost.fix


def test_a_tied_table_explains_no_other_weight():
    def forward(m, ids):
        return F.linear(F.layer_norm(m.mix(m.tokens(ids)), (64,)), m.tokens.weight)

    report = check(Net(forward, tokens=table(1.0), mix=he(nn.Linear(64, 64), 9)), torch.arange(48))
    assert {cause.rule for cause in report.causes} >= {"tied-embedding", "weight-scale"}


def test_zeros_that_block_each_other_are_no_symptom_of_a_scale():
    branch = zero(nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64)), "0.weight", "0.bias", "1.weight")
    report = check(nn.Sequential(*mlp(3, scale=0.4)[:-1], residual(branch), nn.Linear(64, 10)))
    assert [(cause.rule, cause.severity) for cause in report.causes] == [
        ("zero-gradient", "fail"),
        ("scheme-mismatch", "warn"),
    ]


@pytest.mark.parametrize(("bias", "verdict"), [(-6.2, "pass"), (0, "warn"), (6.2, "warn")])
@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_rare_positives_need_a_prior_however_the_loss_is_reduced(bias, verdict, reduction):
    def loss(scores, targets):
        return F.binary_cross_entropy_with_logits(scores, targets, reduction=reduction).sum() / targets.sum()

    model, inputs = edited(mlp(), "6.bias", lambda b: b.fill_(bias)), torch.randn(200, 64)
    targets = (torch.arange(2000) % 499 == 1).float().view(200, 10)
    assert check(model, inputs, targets=targets, loss=loss).verdict == verdict
    assert initcheck.fix(model, inputs, targets, loss).after.verdict == "pass"
    assert model[6].bias.mean().item() == pytest.approx(-6, abs=0.3)


def test_a_prior_of_the_classes_is_not_that_of_a_binary_term():
    def loss(scores, _):
        return F.cross_entropy(scores, LABELS) + F.binary_cross_entropy_with_logits(scores[:, 0], LABELS % 2.0)

    assert check(nn.Sequential(*mlp()[:-1], nn.Linear(64, 1000)), loss=loss, class_prior=[1] * 1000).verdict == "pass"


def test_a_sampled_term_needs_no_prior():
    targets = (torch.arange(480) % 50 == 0).float().view(48, 10)
    assert (
        check(mlp(), targets=targets, loss=lambda *pair: 2 * F.binary_cross_entropy_with_logits(*pair)).verdict
        == "pass"
    )


def test_a_label_that_repeats_along_a_sequence_counts_once():
    model, inputs = nn.Sequential(*mlp()[:-1], nn.Linear(64, 100)), torch.randn(8, 100, 64)
    assert check(model, inputs, targets=torch.arange(8)[:, None].expand(8, 100)).verdict == "pass"
    assert "class-prior" in rules_of(check(model, inputs, targets=torch.randint(8, (8, 100))))


@pytest.mark.parametrize(("combine", "warns"), [(torch.mul, False), (torch.add, True)])
def test_gains_that_are_looked_up_may_start_equal(combine, warns):
    def forward(m, x, classes):
        return m.rest(combine(m.first(x), m.rows[classes]))

    model = Net(forward, first=nn.Linear(64, 64), rows=nn.Parameter(torch.ones(10, 64)), rest=mlp())
    assert ("symmetry" in rules_of(check(model, (torch.randn(48, 64), LABELS)))) == warns
