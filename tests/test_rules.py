"""For each rule, a small model that has the fault; and healthy models that look as if they had one."""

import copy
import textwrap

import pytest
import torch
from models import ROOT, Net, check, edited, encoder, he, mlp, residual, resnet, rules_of
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import initcheck
from initcheck.report.manual import markdown
from initcheck.rules import RULES

TOKENS = {"inputs": torch.randint(100, (24, 16), generator=torch.Generator().manual_seed(0))}
SEQUENCES = {"inputs": torch.randn(12, 40, 64, generator=torch.Generator().manual_seed(0))}


def zero(model, *names):
    for name in names:
        edited(model, name, nn.init.zeros_)
    return model


def unfilled():
    model = mlp()
    model[2].weight = nn.Parameter(torch.empty(64, 64))
    return model


def tied(std, through_meta=False):
    with torch.device("meta" if through_meta else "cpu"):
        model = nn.Sequential(nn.Embedding(100, 64), *encoder()[:-1], nn.Linear(64, 100, bias=False))
        model[-1].weight = model[0].weight
    if through_meta:
        for name, parameter in model.to_empty(device="cpu").named_parameters():
            nn.init.normal_(parameter, parameter.ndim == 1 and "weight" in name, 0.02)
    return edited(model, "0.weight", lambda w: w.normal_(0, std))


def recurrent(kind, **options):
    return Net(
        lambda m, x: m.head(m.rnn(x)[0][:, -1]), rnn=kind(64, 64, batch_first=True, **options), head=nn.Linear(64, 10)
    )


def with_positions(scale):
    model = Net(lambda m, ids: m.rest(m.embed(ids) * scale + m.code), embed=nn.Embedding(100, 64), rest=encoder())
    model.register_buffer("code", torch.arange(16 * 64.0).view(16, 64).sin())
    return model


def post_norm(depth):
    model = encoder(depth, norm_first=False)
    for parameter in model.parameters():
        if parameter.ndim > 1:
            nn.init.xavier_normal_(parameter)
    return model


def between(function):
    return Net(lambda m, x: m.head(function(m.body(x))), body=mlp()[:-1], head=nn.Linear(64, 10))


def lora(a_scale):
    adapter = Net(
        lambda m, x: m.base(x) + m.b(m.a(x)),
        base=he(nn.Linear(64, 64)).requires_grad_(False),
        a=nn.Linear(64, 4, False),
        b=nn.Linear(4, 64, False),
    )
    edited(zero(adapter, "b.weight"), "a.weight", lambda w: w.mul_(a_scale))
    return nn.Sequential(adapter, nn.ReLU(), nn.Linear(64, 10))


def default_stack(depth, dropout=0.0):
    return nn.Sequential(
        *(p for _ in range(depth) for p in (nn.Linear(64, 64), nn.ReLU(), nn.Dropout(dropout))), nn.Linear(64, 10)
    )


def unlisted():
    return Net(lambda m, x: m.head(m.hidden[0](x).relu()), hidden=[nn.Linear(64, 64)], head=nn.Linear(64, 10))


def with_buffer(dtype, use):
    model = Net(lambda m, x: m.body(use(m.extra, x)), body=mlp())
    model.register_buffer("extra", torch.empty(64, dtype=dtype))
    return model


def through_einsum():
    weight = nn.Parameter(torch.full((64, 4, 16), 0.02))
    return Net(lambda m, x: m.rest(torch.einsum("bi,ihd->bhd", x, m.w).flatten(1).relu()), w=weight, rest=mlp())


def noisy():
    def forward(m, x):
        return m.rest(F.linear(x, m.mean + m.sigma * torch.randn(64, 64)).relu())

    mean, sigma = he(nn.Linear(64, 64)).weight, nn.Parameter(torch.full((64, 64), 0.017))
    return Net(forward, mean=mean, sigma=sigma, rest=mlp())


def bag_of_words():
    model = Net(lambda m, ids: m.head(m.embed(ids).mean(1)), embed=nn.Embedding(100, 64), head=nn.Linear(64, 10))
    return edited(model, "embed.weight", lambda w: w.uniform_(-0.005, 0.005))


def scaled_parameter():
    return Net(lambda m, x: m.rest((x @ m.w).relu()), w=nn.Parameter(torch.randn(64, 64)) * 0.18, rest=mlp())


# rule, severity, the place to blame, a function that builds the model, options
def ensemble():
    def forward(m, x):
        return torch.vmap(lambda first, last: F.linear(F.linear(x, first).relu(), last))(m.first, m.last).mean(0)

    return Net(forward, first=nn.Parameter(torch.randn(5, 64, 64) / 6), last=nn.Parameter(torch.randn(5, 10, 64) / 8))


def partly_hidden(seen, hidden):
    mapped = Net(lambda m, x: torch.vmap(m.body)(x), body=mlp(hidden)[:-1])
    return nn.Sequential(mlp(seen)[:-1], mapped, nn.Linear(64, 10))


def written_out_attention(scale):
    def forward(m, x):
        scores = m.q(x) @ m.k(x).mT * scale
        weights = (scores - scores.amax(-1, keepdim=True)).exp()
        return m.head((x + m.out(weights @ m.v(x) / weights.sum(-1, keepdim=True))).mean(1))

    return Net(forward, **{name: nn.Linear(64, 64) for name in ("q", "k", "v", "out")}, head=nn.Linear(64, 10))


def badly_broadcast():
    parts = {"a": he(nn.Linear(64, 64)), "b": he(nn.Linear(64, 64)), "head": nn.Linear(64, 10)}
    return Net(lambda m, x: m.head((m.a(x)[:, None] + m.b(x)).relu().mean(1)), **parts)


FAULTS = [
    ("uninitialized", "fail", "2.weight", unfilled, {}),
    ("uninitialized", "fail", "extra", lambda: with_buffer(torch.float32, lambda b, x: x * b), {}),
    ("uninitialized", "fail", "extra", lambda: with_buffer(torch.int64, lambda b, x: x[:, b]), {}),
    ("uninitialized", "fail", "extra", lambda: with_buffer(torch.bool, lambda b, x: x.masked_fill(~b, 0)), {}),
    ("broken-tie", "fail", "4.weight", lambda: tied(0.02, through_meta=True), TOKENS),
    ("unregistered-parameter", "fail", "hidden", unlisted, {}),
    ("batchnorm-statistics", "fail", "1.running_var", lambda: zero(mlp(norm=nn.BatchNorm1d), "1.running_var"), {}),
    ("sample-leak", "fail", "0.self_attn", lambda: encoder(batch_first=False), {**SEQUENCES, "batch_axis": 0}),
    ("sample-leak", "warn", "0.self_attn", lambda: encoder(batch_first=False), SEQUENCES),
    (
        "sample-leak",
        "fail",
        "rnn",
        lambda: Net(lambda m, x: m.head(m.rnn(x)[0].mean(1)), rnn=nn.GRU(64, 64), head=nn.Linear(64, 10)),
        SEQUENCES,
    ),
    ("symmetry", "fail", "0.weight", lambda: mlp(scale=0), {}),
    ("symmetry", "warn", "2.weight", lambda: edited(mlp(), "2.weight", lambda w: w[32:].copy_(w[:32])), {}),
    ("symmetry", "fail", "w", through_einsum, {}),
    (
        "symmetry",
        "fail",
        "0.self_attn.in_proj_weight",
        lambda: zero(encoder(), "0.self_attn.in_proj_weight"),
        SEQUENCES,
    ),
    ("symmetry", "fail", "0.weight", lambda: edited(tied(0.02), "0.weight", lambda w: w.copy_(w[0].clone())), TOKENS),
    ("unregistered-parameter", "fail", "w", scaled_parameter, {}),
    ("unregistered-parameter", "fail", "1", lambda: mlp().insert(1, Net(lambda _, x: nn.Linear(64, 64)(x))), {}),
    ("squashed-logits", "warn", "6", mlp, {"loss": F.nll_loss, "targets": torch.arange(48) % 10}),
    ("zero-gradient", "fail", None, lambda: default_stack(4).insert(4, Net(lambda _, x: x.detach())), {}),
    ("tied-embedding", "fail", "0.weight", lambda: tied(1), TOKENS),
    ("norm-gain", "fail", "4.weight", lambda: zero(mlp(norm=nn.LayerNorm), "4.weight"), {}),
    ("weight-mean", "warn", "2.branch.1.weight", lambda: edited(resnet(), "2.branch.1.weight", torch.abs_), {}),
    ("weight-outliers", "warn", "2.weight", lambda: edited(mlp(), "2.weight", lambda w: w[3, 5].fill_(12)), {}),
    (
        "recurrent-gain",
        "fail",
        "rnn.weight_hh_l0",
        lambda: edited(recurrent(nn.RNN), "rnn.weight_hh_l0", nn.init.normal_),
        SEQUENCES,
    ),
    (
        "weight-scale",
        "warn",
        "3.weight",
        lambda: edited(mlp(norm=nn.BatchNorm1d), "3.weight", lambda w: w.mul_(100)),
        {},
    ),
    (
        "weight-scale",
        "warn",
        "2.branch.3.weight",
        lambda: edited(resnet(), "2.branch.3.weight", lambda w: w.div_(50)),
        {},
    ),
    ("input-scale", "fail", "0", mlp, {"inputs": 255 * torch.rand(48, 64)}),
    ("squashed-logits", "warn", "6", lambda: mlp().append(nn.Softmax(-1)), {}),
    ("scheme-mismatch", "fail", "0.weight", lambda: default_stack(20), {}),
    (
        "cloned-layers",
        "warn",
        "2.weight",
        lambda: (m := mlp(1)).insert(2, copy.deepcopy(m[0])).insert(3, nn.ReLU()),
        {},
    ),
    ("repeated-block", "warn", "1", lambda: (m := resnet(1)).insert(1, m[1]), {}),
    ("forget-gate", "warn", "rnn", lambda: recurrent(nn.LSTM), SEQUENCES),
    ("no-nonlinearity", "warn", "0", lambda: mlp(2, nn.Identity, 0.7), {}),
    ("drowned-term", "warn", "embed", lambda: with_positions(8), TOKENS),
    ("dead-relu", "fail", "2", lambda: edited(mlp(), "2.bias", lambda b: b.fill_(-2.5)), {}),
    ("saturation", "fail", "0", lambda: edited(mlp(activation=nn.Tanh), "0.bias", lambda b: b.fill_(6)), {}),
    ("activation-mean", "warn", "0", lambda: edited(mlp(1), "0.bias", lambda b: b.fill_(4)), {}),
    (
        "activation-jump",
        "fail",
        "body.4",
        lambda: between(lambda x: x).apply(lambda m: isinstance(m, Net) and m.body.insert(5, Net(lambda _, x: x / 30))),
        {},
    ),
    (
        "activation-drift",
        "fail",
        "1.branch.2",
        lambda: nn.Sequential(*(residual(*mlp(1)[:2], he(nn.Linear(64, 64))) for _ in range(12)), nn.Linear(64, 10)),
        {},
    ),
    (
        "attention-saturated",
        "fail",
        "0.self_attn",
        lambda: edited(encoder(1), "0.self_attn.in_proj_weight", lambda w: w[:128].mul_(7)),
        SEQUENCES,
    ),
    (
        "signal-lost",
        "fail",
        "body.4",
        lambda: between(lambda x: F.dropout(torch.tanh(x * 1e-5 + torch.linspace(-1, 1, 64)), 0.1)),
        {},
    ),
    ("token-collapse", "warn", None, lambda: post_norm(24), SEQUENCES),
    (
        "dtype-range",
        "warn",
        "0",
        lambda: mlp(1, norm=nn.LayerNorm).half(),
        {"inputs": 4000 * torch.randn(48, 64).half()},
    ),
    ("non-finite", "fail", "1", lambda: mlp().insert(1, Net(lambda _, x: x.log())), {}),
    ("non-finite", "fail", "1", lambda: mlp().insert(1, Net(lambda _, x: (x * (x > 0)).sqrt())), {}),
    ("class-prior", "warn", "6", mlp, {"class_prior": [91] + [1] * 9}),
    ("initial-loss", "fail", "6", lambda: edited(mlp(), "6.bias", lambda b: b[0].fill_(20)), {}),
    ("zero-gradient", "fail", "body.4.weight", lambda: between(torch.detach), {}),
    ("symmetry", "fail", "2.weight", lambda: zero(mlp(activation=nn.Tanh), "2.weight"), {}),
    ("symmetry", "fail", "0.a.weight", lambda: lora(0), {}),
    (
        "zero-gradient",
        "warn",
        "spare.weight",
        lambda: Net(lambda m, x: m.body(x), body=mlp(), spare=nn.Linear(3, 3)),
        {},
    ),
    ("gradient-flow", "fail", "0", lambda: mlp(32, norm=nn.BatchNorm1d), {}),
    ("gradient-band", "warn", None, lambda: mlp(14, norm=nn.BatchNorm1d), {}),
    ("unstable-steps", "fail", None, mlp, {"steps": 10, "optimizer": {"name": "sgd", "lr": 1e3}}),
    (
        "nothing-judged",
        "warn",
        None,
        lambda: Net(lambda m, x: m.table.expand(len(x), -1), table=nn.Parameter(torch.zeros(10))),
        {},
    ),
    ("nothing-judged", "warn", None, ensemble, {}),
    ("nothing-judged", "warn", "1.body.0", lambda: partly_hidden(1, 4), {}),
    ("sample-leak", "warn", None, badly_broadcast, {}),
]
TESTED_ELSEWHERE = {"identical-shards", "replicas-differ", "active-adapter", "baseline-drift", "lost-checkpoint"}


@pytest.mark.parametrize(("rule", "severity", "place", "build", "options"), FAULTS, ids=[case[0] for case in FAULTS])
def test_a_fault_is_found_and_named(rule, severity, place, build, options):
    report = check(build, **options)
    cause = next((cause for cause in report.causes if cause.rule == rule), None)
    assert cause is not None, str(report)
    assert (cause.severity, report.verdict) == (severity, severity), str(report)
    assert place is None or place in cause.where[:3]
    assert cause.fix
    assert max(map(len, str(report).splitlines())) <= 80


def test_every_rule_has_a_case_and_a_manual():
    assert {case[0] for case in FAULTS} | TESTED_ELSEWHERE == set(RULES)
    for rule in RULES.values():
        assert list(rule.sections)[:3] == ["What it checks", "Why it matters", "How to fix it"]
        assert rule.explains <= set(RULES)
    assert (ROOT / "docs/rules.md").read_text() == markdown(), "run make docs"


def experts():
    return Net(lambda m, x: m.experts[0](x), experts=nn.ModuleList([mlp(), mlp()]))


def layer_scale():
    blocks = [
        Net(lambda m, x: x + m.gain * m.f(x), f=mlp(1)[:2], gain=nn.Parameter(torch.full((64,), 1e-6)))
        for _ in range(3)
    ]
    return nn.Sequential(*blocks, nn.Linear(64, 10))


def scratch(buffer, x):
    return x + buffer.copy_(torch.linspace(-0.1, 0.1, 64))


HEALTHY = {
    "he relu": (mlp, {}),
    "residual": (lambda: resnet(12), {}),
    "transformer": (encoder, SEQUENCES),
    "noisy weights": (noisy, {}),
    "small table, pooled": (bag_of_words, TOKENS),
    "zero head": (lambda: zero(mlp(), "6.weight"), {}),
    "nested gates": (lambda: zero(resnet(2), "1.branch.3.weight", "2.branch.3.weight", "4.weight"), {}),
    "lora": (lambda: lora(1), {}),
    "layer scale": (layer_scale, {}),
    "idle expert": (experts, {}),
    "frozen body": (lambda: nn.Sequential(mlp()[:-1].requires_grad_(False), nn.Linear(64, 10)), {}),
    "unread output": (lambda: Net(lambda m, x: (m.a(x), m.b(x)), a=mlp(), b=mlp()), {}),
    "scratch buffer": (lambda: with_buffer(torch.float32, scratch), {}),
    "small tied table": (lambda: tied(0.02), TOKENS),
    "positions in balance": (lambda: with_positions(1), TOKENS),
    "time first": (lambda: encoder(batch_first=False), {**SEQUENCES, "batch_axis": 1}),
    "masked logits": (
        lambda: Net(lambda m, x: m.body(x).masked_fill(torch.arange(10) > 7, -torch.inf), body=mlp()),
        {"targets": torch.arange(48) % 8},
    ),
    "stacked lstm": (lambda: nn.Sequential(nn.Embedding(100, 64), recurrent(nn.LSTM, num_layers=3)), TOKENS),
    "small weights behind a norm": (lambda: mlp(3, scale=0.05, norm=nn.LayerNorm), {}),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_model_passes(name):
    build, options = HEALTHY[name]
    report = check(build, **options)
    assert report.verdict == "pass", str(report)


def test_an_excused_threshold_gets_a_note():
    report = check(mlp(3, scale=0.05, norm=nn.LayerNorm))
    assert any(note.rule == "activation-jump" and "later norm" in note.message for note in report.notes)


@pytest.mark.parametrize("dropout", [0, 0.1])
def test_many_fading_layers_are_one_cause(dropout):
    report = check(default_stack(30, dropout))
    assert [cause.rule for cause in report.causes] == ["scheme-mismatch"]
    assert {"signal-lost", "gradient-flow"} <= {symptom.rule for symptom in report.symptoms(report.causes[0])}


@pytest.mark.parametrize("build", [unfilled, lambda: mlp(scale=0), lambda: default_stack(10), lambda: mlp(scale=20)])
def test_the_printed_remedy_mends_the_model(build):
    report, model = check(build), build()
    printed = str(report).partition("      fix")[2].partition("\n\n")[0]
    exec(textwrap.dedent(" " * 9 + printed), {"model": model, "nn": nn, "torch": torch})
    assert report.verdict == "fail"
    assert check(model).verdict != "fail"


def test_thresholds_can_be_set():
    model = mlp()
    assert check(model).verdict == "pass"
    assert "dead-relu" in rules_of(check(model, thresholds={"dead_relu": 0.3}))
    assert check(model, thresholds={"activation_jump": 1.2}).verdict == "fail"
    with pytest.raises(initcheck.InitcheckError, match="Did you mean 'gradient_flow'"):
        check(model, thresholds={"gradient_flwo": 3})


def test_what_was_not_measured_is_skipped():
    skipped = check(mlp().requires_grad_(False), torch.randn(1, 64), loss=None).skipped
    assert {"initial-loss", "gradient-flow", "zero-gradient", "signal-lost", "uninitialized"} <= set(skipped)


def test_an_ignored_finding_stays_visible():
    report = check(between(torch.detach), ignore=[{"rule": "zero-gradient", "layers": "body.*", "reason": "stage one"}])
    assert report.verdict == "pass"
    assert [note.ignored for note in report.notes] == ["stage one"]


def test_an_ignore_covers_only_its_layers():
    report = check(
        between(torch.detach), ignore=[{"rule": "zero-gradient", "layers": ["body.0", "body.4"], "reason": "x"}]
    )
    assert report.causes[0].where == ("body.2.weight", "body.2.bias")


def test_ignoring_a_cause_hides_no_other_fault():
    report = check(default_stack(20), ignore=[{"rule": "scheme-mismatch", "reason": "known"}])
    assert report.verdict == "fail"
    assert all(finding.caused_by != "scheme-mismatch" for finding in report.findings)


@pytest.mark.parametrize(
    "forward",
    [lambda m, x: m.body(x), lambda m, x: (scores := m.body(x)).gather(1, m.side(scores).argsort(1))],
    ids=["unused", "picks"],
)
def test_an_idle_layer_is_not_blamed_for_the_gradient_of_the_others(forward):
    report = check(Net(forward, body=mlp(32, norm=nn.BatchNorm1d), side=nn.Linear(10, 10)))
    assert [(cause.rule, cause.severity) for cause in report.causes] == [
        ("gradient-flow", "fail"),
        ("zero-gradient", "warn"),
    ]


@pytest.mark.parametrize(
    "masked",
    [lambda x, token, at: torch.where(at, token, x), lambda x, token, at: x * ~at + token.expand_as(x) * at],
    ids=["where", "weighted"],
)
@pytest.mark.parametrize("shape", [(64,), (1, 64)], ids=str)
def test_a_token_that_this_batch_does_not_use_only_warns(masked, shape):
    def forward(m, x):
        return m.body(masked(m.stem(x), m.token, x[:, :1] > 99))

    model = Net(forward, stem=he(nn.Linear(64, 64)), token=nn.Parameter(torch.zeros(shape)), body=mlp())
    report = check(model)
    assert (report.verdict, report.causes[0].where) == ("warn", ("token",))


def test_two_zero_factors_of_an_update_to_a_matrix_are_no_idle_token():
    base = he(nn.Linear(64, 64)).requires_grad_(False)
    factors = {"b": nn.Parameter(torch.zeros(64, 4)), "a": nn.Parameter(torch.zeros(4, 64))}
    adapted = Net(lambda m, x: F.linear(x, m.base.weight + m.b @ m.a), base=base, **factors)
    assert check(mlp().insert(2, adapted).insert(3, nn.ReLU())).verdict == "fail"


def taught(m, x):
    with torch.no_grad():
        hint = m.hidden[0](x)
    return m.body(x + hint)


@pytest.mark.parametrize(
    ("forward", "found"),
    [
        (taught, set()),
        (lambda m, x: nn.Linear(64, 64) and m.body(x), set()),
        (lambda m, x: checkpoint(m.hidden[0], m.body[0](x), use_reentrant=True), {"unregistered-parameter"}),
        (lambda m, x: (m.body(x), m.hidden[0](x)), {"unregistered-parameter"}),
    ],
    ids=["teacher", "thrown away", "reentrant checkpoint", "second output"],
)
def test_only_weights_that_could_learn_must_be_registered(forward, found):
    report = check(Net(forward, body=mlp(), hidden=[nn.Linear(64, 64)]))
    assert rules_of(report) & {"unregistered-parameter"} == found


def test_a_stale_ignore_is_reported():
    report = check(mlp(), ignore=[{"rule": "dead-relu", "reason": "old"}])
    assert [finding.rule for finding in report.findings] == ["stale-ignore"]


@pytest.mark.parametrize(("scale", "rules"), [(1 / 8, []), (8, ["attention-saturated"])])
def test_a_softmax_that_is_written_out_is_attention(scale, rules):
    assert [finding.rule for finding in check(written_out_attention(scale), **SEQUENCES).findings] == rules


def test_a_small_hidden_part_is_named_as_skipped():
    report = check(partly_hidden(4, 2)).to_dict()
    assert report["verdict"] == "pass"
    reason = "1.body.0 and 1 more ran in code that cannot be followed"
    assert {"rule": "nothing-judged", "reason": reason} in report["skipped"]


@pytest.mark.parametrize(("zeroed", "fails"), [(["8.weight"], False), (["6.weight", "8.weight"], True)])
def test_a_zero_head_in_a_hidden_part_is_a_gate(zeroed, fails):
    body = mlp(4)
    for name in zeroed:
        zero(body, name)
    report = check(nn.Sequential(body[:2], Net(lambda m, x: torch.vmap(m.rest)(x), rest=body[2:])))
    assert (report.verdict == "fail") == fails


def test_a_table_that_biases_attention_is_not_hidden():
    def forward(m, x):
        return m.head(x + F.scaled_dot_product_attention(x / 8, x, m.value(x), attn_mask=m.table * 2)).mean(1)

    parts = {"table": nn.Parameter(torch.zeros(40, 40)), "value": nn.Linear(64, 64), "head": nn.Linear(64, 10)}
    assert "nothing-judged" not in check(Net(forward, **parts), **SEQUENCES).skipped


@pytest.mark.parametrize(
    ("through", "severity"),
    [
        (lambda m, h: h * torch.zeros_like(h).scatter(1, m.side(h).topk(48).indices, 1), "warn"),
        (lambda m, h: h + m.side(h).detach(), "fail"),
        (lambda m, h: h * m.side(h).detach().topk(1).values, "fail"),
        (lambda m, h: m.codes(m.side(h).argmax(1)), "fail"),  # a quantizer with no straight-through
    ],
    ids=["picks", "detached", "detached values", "only way"],
)
def test_a_branch_that_only_picks_indices_warns(through, severity):
    parts = {"first": mlp(2)[:-1], "side": mlp(1)[:1], "codes": nn.Embedding(64, 64), "head": nn.Linear(64, 10)}
    report = check(Net(lambda m, x: m.head(through(m, m.first(x))), **parts))
    assert [f.severity for f in report.findings if "side.0.weight" in f.where] == [severity]


def test_arithmetic_on_detached_proposals_is_no_signal():
    def forward(m, x):
        hidden = m.body(x)
        proposals = m.propose(hidden)
        pixels = 500 * proposals.detach().sigmoid() + 500 * x[:, :10].tanh()
        return proposals, m.head(hidden.gather(1, pixels[:, :1].long().abs() % 64 + torch.arange(64) * 0) + hidden)

    def loss(outputs, targets):
        return sum(F.cross_entropy(output, torch.arange(48) % 10) for output in outputs)

    report = check(Net(forward, body=mlp()[:-1], propose=nn.Linear(64, 10), head=nn.Linear(64, 10)), loss=loss)
    assert max(layer.std for layer in report.structure.layers) > 100
    assert report.verdict == "pass"


@pytest.mark.parametrize(("names", "severity"), [(("0", "1"), "warn"), (("mean", "spread"), "fail")])
def test_one_of_several_like_heads_may_get_no_gradient_for_a_batch(names, severity):
    def forward(m, x):
        hidden = m.body(x)
        return [head(hidden) for head in m.heads.values()]

    def loss(outputs, targets):
        return F.cross_entropy(outputs[0], torch.arange(48) % 10) + 0 * outputs[1].sum()

    model = Net(forward, body=mlp()[:-1], heads=nn.ModuleDict({name: mlp(1) for name in names}))
    assert [(f.rule, f.severity) for f in check(model, loss=loss).findings] == [("zero-gradient", severity)]


def test_the_leak_test_is_skipped_for_a_model_that_returns_classes_in_eval_mode():
    model = Net(lambda m, x: m.body(x) if m.training else m.body(x).argmax(1), body=badly_broadcast())
    assert "sample-leak" in check(model).skipped


def test_a_mask_after_the_exponential_counts():
    def forward(m, x):
        unit = F.normalize(m.q(x), dim=-1)
        weights = (unit @ unit.mT * 10).exp() * (1 - torch.eye(40))
        return m.head(x + weights / weights.sum(-1, keepdim=True) @ m.v(x)).mean(1)

    model = Net(forward, q=nn.Linear(64, 64), v=nn.Linear(64, 64), head=nn.Linear(64, 10))
    assert check(model, **SEQUENCES).verdict == "pass"


@pytest.mark.parametrize(("scale", "fails"), [(0.015, False), (0.001, True)])
def test_a_drop_is_excused_while_the_norm_after_it_gives_a_usable_signal(scale, fails):
    model = edited(mlp(norm=lambda width: nn.BatchNorm1d(width, eps=2e-3)), "3.weight", lambda w: w.mul_(scale))
    jumps = [f.severity for f in check(model).findings if f.rule == "activation-jump"]
    assert ("fail" in jumps) == fails


def test_a_zero_gain_is_fine_in_a_norm_that_adds_its_input_back():
    class Response(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.zeros(64))

        def forward(self, x):
            return self.weight * (x / x.norm(dim=1, keepdim=True)) + x

    model = mlp().insert(2, Response())
    assert "norm-gain" not in [f.rule for f in check(model, torch.randn(48, 64) / 8).findings]


def test_attention_is_measured_when_an_empty_tensor_stands_for_the_packed_weights():
    def forward(m, x):
        apart = {f"{name}_proj_weight": getattr(m, name).weight for name in "qkv"}
        options = (torch.empty(0), None, None, None, False, 0.0, m.out.weight, None)
        mixed, _ = F.multi_head_attention_forward(
            *[x.transpose(0, 1)] * 3, 64, 4, *options, use_separate_proj_weight=True, **apart
        )
        return mixed.mean(0)

    model = Net(forward, **{name: he(nn.Linear(64, 64, False), 5) for name in ("q", "k", "v", "out")})
    assert "attention-saturated" in [f.rule for f in check(model, **SEQUENCES).findings]


def test_nan_that_a_later_step_raises_on_is_traced_to_its_cause():
    def sampling(encoder):
        return Net(
            lambda m, x: m.decoder(torch.distributions.Normal(m.encoder(x), 1, validate_args=True).rsample()),
            encoder=encoder,
            decoder=nn.Linear(10, 10),
        )

    model = sampling(mlp(40, scale=15))
    report = check(model, steps=2)
    assert [cause.rule for cause in report.causes] == ["weight-scale"]
    assert "Expected parameter loc" in next(f.message for f in report.findings if f.rule == "non-finite")
    assert {"zero-gradient", "initial-loss", "gradient-flow", "nothing-judged"} <= report.skipped.keys()
    assert initcheck.fix(model, torch.randn(48, 64), loss="cross_entropy").after.verdict != "fail"
    with pytest.raises(initcheck.InitcheckError, match="cannot be multiplied"):
        check(sampling(nn.Linear(64, 7)))
