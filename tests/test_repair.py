"""`fix`, `suggest SPEC`, `compare` and `--steps`."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from models import CONFIGS, Net, check, edited, encoder, mlp, resnet, same, snapshot
from test_rules import FAULTS, lora, tied
from torch import nn
from torch.nn import functional as F

import initcheck
from initcheck.repair.recipe import python_source
from initcheck.schemes import draws

NOT_THE_INIT = {
    "broken-tie", "unregistered-parameter", "sample-leak", "squashed-logits", "repeated-block", "no-nonlinearity",
    "signal-lost", "non-finite", "unstable-steps", "nothing-judged", "zero-gradient", "activation-jump", "dtype-range",
}  # fmt: skip
REPAIRABLE = [
    case for case in FAULTS if case[0] not in NOT_THE_INIT and case[2] != "extra" and case[0] != "uninitialized"
]


def fix(model, inputs=None, **options):
    return initcheck.fix(model, torch.randn(48, 64) if inputs is None else inputs, loss="cross_entropy", **options)


@pytest.mark.parametrize("case", REPAIRABLE, ids=lambda case: case[0])
def test_a_fault_of_the_init_is_repaired(case):
    rule, *_, build, options = case
    recipe = fix(build(), **options)
    assert recipe.after.verdict != "fail", str(recipe)
    assert rule not in {cause.rule for cause in recipe.after.causes}, str(recipe)


@pytest.mark.parametrize("config", sorted(CONFIGS.glob("broken*")), ids=lambda path: path.stem)
def test_the_spec_and_the_code_both_give_what_was_checked(cli, run_json, config):
    result = cli("fix", config, "-o", "out/fixed.yaml", "--format", "json")
    assert result.exit_code == 0
    assert run_json("out/fixed.yaml")["layers"] == json.loads(result.stdout)["after"]["layers"]
    model = initcheck.build(config)
    assert "initcheck" not in Path("out/fixed_init.py").read_text().partition("\n")[2]
    runpy.run_path("out/fixed_init.py")["initialize"](model)
    assert same(snapshot(model), snapshot(initcheck.build("out/fixed.yaml")))


def test_rules_are_readable(cli):
    cli("fix", CONFIGS / "broken_tiny_weights.yaml", "-o", "fixed.yaml")
    assert [rule["scheme"] for rule in yaml.safe_load(Path("fixed.yaml").read_text())["init"]] == [
        "he",
        "lecun",
        "zeros",
    ]


def test_the_new_spec_works_from_another_folder(cli, write, monkeypatch):
    write(
        "project/net.py",
        """
        import torch
        from torch import nn
        def build():
            model = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 3))
            model[0].weight = nn.Parameter(torch.empty(64, 8))
            return model
        def loss(output, targets): return output.square().mean()
        """,
    )
    for factory in ("net.py:build", "net:build"):
        write("project/m.yaml", f"model: {{factory: '{factory}'}}\ninput: {{shape: [8]}}\nloss: net.py:loss")
        assert cli("fix", "project/m.yaml", "-o", "far/away/fixed.yaml").exit_code == 0
        with monkeypatch.context() as inside:
            inside.chdir("far")
            assert cli("run", "away/fixed.yaml").exit_code == 0


def test_an_architecture_fault_exits_1_and_says_what_to_change(cli, write):
    write(
        "net.py",
        """
        from torch import nn
        class Cut(nn.Sequential):
            def forward(self, x): return self[1](self[0](x).relu().detach())
        def build(): return Cut(nn.Linear(8, 64), nn.Linear(64, 3))
        """,
    )
    result = cli("fix", "net.py:build", "--input", 8, "-o", "fixed.yaml")
    assert result.exit_code == 1
    assert "remove the detach" in result.stdout


def test_a_file_that_fix_did_not_write_is_kept(cli, write):
    write("fixed_init.py", "mine")
    assert cli("fix", CONFIGS / "broken_zeros.yaml", "-o", "fixed.yaml").exit_code == 2
    assert Path("fixed_init.py").read_text() == "mine"
    assert not Path("fixed.yaml").exists()


def test_its_own_code_is_replaced_only_until_it_is_edited(cli):
    arguments = ("fix", CONFIGS / "broken_zeros.yaml", "-o", "fixed.yaml")
    assert [cli(*arguments).exit_code for _ in range(2)] == [0, 0]
    Path("fixed_init.py").write_text(Path("fixed_init.py").read_text().replace("0.5", "0.4"))
    assert cli(*arguments).exit_code == 2


def test_the_code_defines_every_name_that_any_scheme_uses():
    functions = [value for value in vars(draws).values() if getattr(value, "__module__", "") == draws.__name__]
    code = python_source({function.__name__: (function, {}) for function in functions}, seed=0)
    command = [sys.executable, "-m", "ruff", "check", "--isolated", "--select", "F821", "-"]
    result = subprocess.run(command, input=code, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_code_takes_a_wrapped_model():
    recipe, namespace = fix(repaired := mlp(scale=0)), {}
    exec(recipe.to_python(), namespace)
    namespace["initialize"](nn.DataParallel(model := mlp(scale=0)))
    assert same(snapshot(model), snapshot(repaired))


def test_steps_in_float16_use_float32_copies():
    assert check(mlp().half(), torch.randn(48, 64).half(), steps=5).verdict == "pass"


@pytest.mark.parametrize("build", [mlp, resnet, lambda: lora(1), lambda: mlp().append(nn.Softmax(-1))])
def test_a_model_with_nothing_to_repair_stays_bit_for_bit(build):
    before = snapshot(model := build())
    assert fix(model).rules == []
    assert same(snapshot(model), before)


def test_only_the_damaged_layer_changes():
    before = snapshot(model := edited(resnet(), "2.branch.1.weight", lambda w: w.mul_(100)))
    fix(model)
    assert [name for name, tensor in snapshot(model).items() if not torch.equal(tensor, before[name])] == [
        "2.branch.1.weight"
    ]
    assert model[2].branch[1].weight.std().item() == pytest.approx(model[1].branch[1].weight.std().item(), rel=0.1)


def test_ties_gates_parametrizations_and_frozen_weights_are_kept():
    fix(model := tied(1), torch.randint(100, (8, 16)))
    assert model[0].weight is model[-1].weight
    model = edited(mlp(6, scale=0.2), "12.weight", nn.init.zeros_)
    nn.utils.parametrizations.weight_norm(model[2])
    frozen = model[0].requires_grad_(False).weight.mul_(5).clone()
    assert fix(model).after.verdict == "pass"
    assert torch.equal(model[0].weight, frozen)
    assert not model[12].weight.any()
    assert nn.utils.parametrize.is_parametrized(model[2])


def test_two_zero_factors_get_one_redrawn():
    assert fix(model := lora(0)).after.verdict == "pass"
    assert model[0].a.weight.any()
    assert not model[0].b.weight.any()


def test_a_matrix_used_as_in_by_out_gets_the_right_fan():
    weights = nn.ParameterList(0.001 * torch.randn(shape) for shape in ((64, 512), (512, 64), (64, 10)))
    fix(Net(lambda m, x: ((x @ m.w[0]).relu() @ m.w[1]).relu() @ m.w[2], w=weights))
    assert weights[0].var().item() == pytest.approx(2 / 64, rel=0.05)


@pytest.mark.parametrize("activation", [nn.ReLU, nn.GELU, nn.Sigmoid])
def test_a_very_deep_stack_learns_after_fix(activation):
    def final_loss(model):
        optimizer = torch.optim.Adam(model.parameters(), 3e-4)
        for _ in range(80):
            optimizer.zero_grad()
            (loss := F.cross_entropy(model(inputs), inputs[:, :4].argmax(1))).backward()
            optimizer.step()
        return loss.item()

    inputs = torch.randn(128, 64)
    fix(repaired := mlp(32, activation, scale=0.4))
    assert final_loss(repaired) < 0.7 < 1.2 < final_loss(mlp(32, activation, scale=0.4))


def test_suggest_follows_the_real_activation(cli, write):
    spec = write(
        "m.yaml",
        "model: {layers: [{Linear: 50}, ReLU, {Linear: 30}, Tanh, {Linear: 4}]}\n"
        "input: {shape: [20]}\ninit: {scheme: normal, std: 1e-3}",
    )
    groups = json.loads(cli("suggest", spec, "--format", "json").stdout)["groups"]
    assert [(group["reason"], group["init"]["scheme"]) for group in groups] == [
        ("before relu", "he"),
        ("before tanh", "xavier"),
        ("output head", "lecun"),
    ]
    assert "before tanh" in cli("suggest", spec).stdout


def test_compare(cli):
    arguments = ("compare", CONFIGS / "mlp.yaml", "--init", "zeros, he,{scheme: normal, std: 1}", "--steps", 4)
    runs = [json.loads(line) for line in cli(*arguments, "--format", "json").stdout.splitlines()]
    assert [run["verdict"] for run in runs] == ["fail", "pass", "fail"]
    assert runs[1]["steps"][-1]["loss"] < runs[0]["steps"][-1]["loss"]
    assert "loss at step" in cli(*arguments, "-o", "compare.html").stdout
    assert Path("compare.html").read_text().count("<figure>") == 2


def test_steps_match_a_training_loop():
    model, inputs, targets = mlp(), torch.randn(32, 64), torch.randint(10, (32,))
    steps = check(
        model, inputs, targets=targets, steps=4, optimizer={"name": "sgd", "lr": 0.1, "momentum": 0.9}
    ).to_dict()["steps"]
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    assert len(steps) == 4
    for step in steps:
        optimizer.zero_grad()
        (loss := F.cross_entropy(model(inputs), targets)).backward()
        assert (step["loss"], step["grad_norms"]["2.weight"]) == pytest.approx(
            (loss.item(), model[2].weight.grad.norm().item()), rel=1e-4
        )
        optimizer.step()


@pytest.mark.parametrize(
    ("optimizer", "message"), [({"name": "adam", "lr": 1}, "grows"), ({"name": "sgd", "lr": 1e6}, "NaN or Inf")]
)
def test_steps_that_go_wrong(optimizer, message):
    assert any(message in cause.message for cause in check(mlp(), steps=10, optimizer=optimizer).causes)


def test_a_gradient_that_dies():
    model = edited(mlp(1), "2.weight", torch.abs_)  # so that lowering the output turns every unit off
    report = check(model, torch.rand(48, 64), loss=lambda out, _: out.mean() + 100, steps=20, optimizer={"lr": 0.01})
    assert any("dies at step" in finding.message for finding in report.findings), str(report)


def test_gates_and_biases_may_grow_from_zero():
    assert check(edited(mlp(), "6.weight", nn.init.zeros_), steps=10).verdict == "pass"


def rezero():
    def block():
        branch = edited(mlp(1)[:2].append(nn.Linear(64, 64, False)), "2.weight", nn.init.zeros_)
        return Net(lambda m, x: x + m.gain * m.branch(x), branch=branch, gain=nn.Parameter(torch.zeros(1)))

    return nn.Sequential(block(), block(), nn.Linear(64, 10)), torch.randn(48, 64), ["0.branch.2.weight"], ["0.gain"]


def zero_tables():
    words, contexts = (edited(nn.Embedding(48, 10), "weight", nn.init.zeros_) for _ in range(2))
    model = Net(lambda m, ids: m.words(ids) * m.contexts(47 - ids), words=words, contexts=contexts)
    return model, torch.arange(48), ["words.weight"], []


def snake():
    wave = Net(lambda m, x: x + (m.rate * x).sin() ** 2, rate=nn.Parameter(torch.zeros(64)))
    return nn.Sequential(nn.Linear(64, 64), wave, nn.Linear(64, 10)), torch.randn(48, 64), ["1.rate"], []


@pytest.mark.parametrize("build", [rezero, zero_tables, snake])
def test_zeros_that_can_never_move_are_repaired(build):
    model, inputs, redrawn, kept = build()
    recipe = initcheck.fix(model, inputs, loss="cross_entropy")
    assert (recipe.before.verdict, recipe.after.verdict) == ("fail", "pass")
    assert [bool(model.get_parameter(name).any()) for name in redrawn + kept] == [True] + [False] * len(kept)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("lookup", [True, False])
def test_attention_that_a_large_input_saturates_is_mended_at_the_input(lookup, fused):
    def attend(m, x):
        return m.out(F.scaled_dot_product_attention(m.q(x), m.k(x), m.v(x))) + x

    by_hand = Net(attend, **{name: nn.Linear(64, 64) for name in ("q", "k", "v", "out")})
    model = Net(
        lambda m, x: m.head(m.norm(m.block(m.first(x) * 16))),
        first=nn.Embedding(100, 64) if lookup else nn.Linear(8, 64),
        block=encoder(1, norm_first=False)[0] if fused else by_hand,
        norm=nn.LayerNorm(64),
        head=nn.Linear(64, 10),
    )
    recipe = fix(model, torch.randint(100, (12, 40)) if lookup else torch.randn(12, 40, 8))
    finding = next(f for f in recipe.before.findings if f.rule == "attention-saturated")
    assert (finding.where[0], "'first.weight'" in finding.fix) == ("first", True)
    assert "attention-saturated" not in [f.rule for f in recipe.after.findings]
    assert recipe.after.verdict != "fail"
