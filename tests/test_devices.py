"""What must hold off the CPU. These run on a GPU; without one, `test_stand_in.py` runs them on a stand-in."""

import copy
import math
import re
import warnings

import pytest
import torch
from models import CONFIGS, DEEP_MODELS, Net, check, edited, mlp, rules_of, same, snapshot
from test_rules import FAULTS, HEALTHY
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import rnn

import initcheck
from initcheck.probe import moments
from initcheck.spec import construct

pytestmark = pytest.mark.skipif(not torch.accelerator.is_available(), reason="needs a GPU")
DEVICE = torch.device((torch.accelerator.current_accelerator() or torch.device("cpu")).type, 0)
BACKEND = torch.get_device_module(DEVICE)
FACTORY = "model: {factory: 'net.py:Net', setup: %s}\ninput: {shape: [64]}\n"


def check_there(build, options):
    """With the CPU's weights. What the model holds without registering it goes along, as does what it makes later."""

    def moved():
        with torch.device("cpu"):
            model = build()
        for module in list(model.modules()):
            for name, value in vars(module).items():
                if isinstance(value, list) and all(isinstance(part, nn.Module) for part in value):
                    nn.ModuleList(value).to(DEVICE)
                elif isinstance(value, torch.Tensor):
                    setattr(module, name, value.to(DEVICE))
        return model.to(DEVICE)

    options = {"inputs": torch.randn(48, 64), **options}
    with torch.device(DEVICE):
        return check(moved, **options)


def assert_close(report, expected):
    """Within the rounding of TF32, which cuDNN's convolutions use."""
    assert (report["verdict"], report["device"]) == (expected["verdict"], str(DEVICE))
    for part in ("layers", "parameters"):
        for key in ("std", "grad_norm"):
            ours, theirs = ([entry[key] or 0 for entry in each[part]] for each in (report, expected))
            assert ours == pytest.approx(theirs, rel=0.02, abs=1e-4 * max(theirs))


def waits_of(run):
    """How often the host waited for the device."""
    if hasattr(BACKEND, "waits"):
        before = BACKEND.waits
        run()
        return BACKEND.waits - before
    if DEVICE.type != "cuda":
        pytest.skip("only CUDA tells")
    run()
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            run()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return len(caught)


@pytest.mark.parametrize("config", sorted(CONFIGS.glob("*.yaml")), ids=lambda path: path.stem)
def test_a_spec_gives_the_cpus_verdict_and_figures(run_json, config):
    assert_close(run_json(config, "--device", DEVICE), run_json(config))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("rows", [7, 4100])
@pytest.mark.parametrize(
    ("offset", "scale"), [(0, 1), (25, 1), (0, 0), (1000, 1), (0.1, 0), (0, 1e30), (0, 1e-30), (1e-18, 1e-20)]
)
def test_a_layers_figures_are_exact(dtype, rows, offset, scale):
    values, calls = (torch.randn(rows, 1031) * scale + offset).to(dtype), []
    model = Net(lambda m, x: calls.append(0) or m.head(x), head=nn.Linear(1031, 1)).to(DEVICE, dtype)
    report = check(model, values, loss=lambda scores, _: scores.float().sum(), expected=1.0).to_dict()
    exact, layer, weight = values.double(), report["layers"][0], model.head.weight.double()
    assert layer["std"] == pytest.approx(exact.std().item(), rel=1e-4, abs=1e-15 * offset)
    assert abs(layer["mean"] - exact.mean().item()) <= 1e-6 * exact.abs().max().item()
    assert report["parameters"][0]["std"] == pytest.approx(weight.std().item(), rel=1e-5)
    assert report["parameters"][0]["grad_norm"] == pytest.approx(exact.sum(0).norm().item(), rel=0.01, abs=0)
    cancels = dtype == torch.bfloat16 and rows > 7 and offset > 30 * scale
    assert len(calls) == 1 + (cancels or scale not in (0, 1))


@pytest.mark.parametrize("scale", [1, 1e30, 1e-30])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_norms_are_exact_at_any_scale(dtype, scale):
    values = (torch.randn(300, 1001) * scale).to(dtype)
    parts = [values, values.T, values[:, ::3], values[0].expand(9, -1), values[0]]
    there = values.to(DEVICE)
    found = moments.norms([there, there.T, there[:, ::3], there[0].expand(9, -1), there[0]])
    assert found == pytest.approx([part.double().norm().item() for part in parts], rel=1e-9, abs=0)


@pytest.mark.parametrize("kind", DEEP_MODELS)
def test_a_model_gives_the_cpus_verdict_and_figures(kind):
    model, inputs = DEEP_MODELS[kind](3)
    expected = check(model, inputs).to_dict()
    assert_close(check(model.to(DEVICE), inputs).to_dict(), expected)


@pytest.mark.parametrize(("rule", "severity", "place", "build", "options"), FAULTS, ids=[case[0] for case in FAULTS])
def test_every_fault_is_found(rule, severity, place, build, options):
    report = check_there(build, options)
    assert report.verdict == severity
    assert rule in {cause.rule for cause in report.causes}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_model_passes(name):
    build, options = HEALTHY[name]
    assert check_there(build, options).verdict == "pass"


class AddsPositions(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.randn(9, 64))

    def forward(self, x):
        return x + self.table


def with_positions(depth):
    parts = (part for _ in range(depth) for part in (nn.Linear(64, 64), AddsPositions()))
    return nn.Sequential(*parts), torch.randn(4, 9, 64)


@pytest.mark.parametrize("build", [*DEEP_MODELS.values(), with_positions], ids=[*DEEP_MODELS, "positions"])
def test_waits_are_few_at_any_depth(build):
    def waits(depth):
        model, inputs = (part.to(DEVICE) for part in build(depth))
        return waits_of(lambda: check(lambda: model, inputs))

    assert 0 < waits(12) <= min(waits(2) + 5, 40)


def test_the_seed_sets_the_devices_draws_and_its_random_state_is_kept():
    def first_std(seed):
        with torch.device(DEVICE):
            return check(lambda: mlp().insert(2, nn.Dropout()), inputs, seed=seed).to_dict()["layers"][3]["std"]

    inputs, before = torch.randn(48, 64, device=DEVICE), BACKEND.get_rng_state(DEVICE)
    assert first_std(1) == pytest.approx(first_std(1), rel=1e-6) != first_std(2)
    assert torch.equal(BACKEND.get_rng_state(DEVICE), before)


@pytest.mark.parametrize("options", [{}, {"loss": None}, {"loss": "mse"}, {"class_prior": [9] + [1] * 9}], ids=str)
def test_it_can_be_the_default_device(options):
    with torch.device(DEVICE):
        model, inputs = DEEP_MODELS["gated"](2)
        report = check(model, inputs, **options).to_dict()
    assert_close(report, check(model.cpu(), inputs.cpu(), **options).to_dict())


def test_a_repair_draws_what_it_does_on_the_cpu():
    model, inputs = mlp(6, nn.GELU, scale=0), torch.randn(48, 64)
    twin = copy.deepcopy(model).to(DEVICE)
    assert initcheck.fix(model, inputs, loss="cross_entropy").after.verdict == "pass"
    with torch.device(DEVICE):
        initcheck.fix(twin, inputs, loss="cross_entropy")
    torch.testing.assert_close(twin.cpu().state_dict(), model.state_dict())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_steps_learn_and_leave_the_weights_as_they_were(dtype):
    model = mlp(norm=nn.BatchNorm1d).to(DEVICE, dtype)
    before = snapshot(model)
    steps = check(model, torch.randn(48, 64, dtype=dtype), steps=5).structure.record.steps
    assert steps[-1].loss < steps[0].loss
    assert same(snapshot(model), before)


@pytest.mark.parametrize("device", ["cpu", DEVICE], ids=["cpu", "gpu"])
def test_an_overflow_is_called_inf(device):
    report = check(mlp(8, scale=8).to(device).half(), torch.randn(48, 64).half())
    assert any(finding.message.startswith("Inf first appears") for finding in report.findings)


def recurrent(pack):
    def forward(m, *inputs):
        m.cudnn.append(torch.backends.cudnn.enabled)
        return m.head(m.gru(pack(*inputs))[1][0])

    return Net(forward, gru=nn.GRU(8, 32, batch_first=True), head=nn.Linear(32, 4), cudnn=[]).to(DEVICE)


def test_the_lengths_of_sequences_stay_on_the_cpu():
    def pack(values, lengths):
        return rnn.pack_padded_sequence(values, lengths, batch_first=True)

    values, lengths = torch.randn(16, 5, 8), torch.tensor([5] * 8 + [3] * 8)
    assert check(recurrent(pack), (values.to(DEVICE), lengths)).verdict != "fail"
    assert check(recurrent(lambda packed: packed), (pack(values, lengths),)).verdict != "fail"


def test_an_rnn_in_eval_mode_runs_without_cudnn():
    model = recurrent(lambda values: values).eval()
    assert check(model, torch.randn(16, 5, 8), mode="as-built").verdict != "fail"
    assert (model.cudnn, torch.backends.cudnn.enabled) == ([False], True)


def test_a_model_may_span_devices():
    model = Net(lambda m, ids: m.body(m.table(ids).to(DEVICE)), table=nn.Embedding(50, 512), body=mlp(width=512))
    model.body.to(DEVICE)
    assert check(model, torch.arange(16), targets=torch.randn(16, 10), loss="mse").verdict != "fail"


def test_an_unwritten_index_never_reaches_a_kernel():
    model = Net(lambda m, x: m.body(x + m.table(m.places[:48])), body=mlp(), table=nn.Embedding(50, 64))

    def build():
        model.register_buffer("places", torch.empty(50, dtype=torch.int64))
        return model.to(DEVICE)

    assert check(build).causes[0].where == ("places",)
    assert not getattr(BACKEND, "asserted", False)
    assert torch.ones(3, device=DEVICE).sum() == 3


@pytest.mark.parametrize(
    ("forward", "options", "message"),
    [
        (lambda m, ids: m.table(ids + 1), {}, "layer table .* an index is 48, outside 0 to 47"),
        (lambda m, ids: m.table(ids) + m.table(ids - 1), {}, "an index is -1"),
        (lambda m, ids: m.table(torch.arange(49, device=DEVICE)), {}, "an index is 48"),
        (lambda m, ids: F.one_hot(ids, 10) * m.table(ids), {}, "a label is 47, outside 0 to 9"),
        (lambda m, ids: m.table(ids), {"targets": torch.arange(48) % 11}, "the loss .* a label is 10, outside 0 to 9"),
        (lambda m, ids: m.table(ids), {"targets": torch.ones(48, 10), "loss": nn.BCELoss()}, "a probability is -"),
        (lambda m, ids: m.table(m.table(ids).multinomial(1)), {}, "a probability is -"),
    ],
)
def test_a_value_out_of_range_is_named_and_the_device_survives(forward, options, message):
    with pytest.raises(initcheck.InitcheckError, match=message):
        check(Net(forward, table=nn.Embedding(48, 10)).to(DEVICE), torch.arange(48), **options)
    assert not getattr(BACKEND, "asserted", False)
    assert torch.ones(3, device=DEVICE).sum() == 3


def test_ignored_labels_are_in_range():
    assert check(mlp().to(DEVICE), targets=torch.tensor([-100, 9, 0] * 16)).verdict != "fail"


def test_a_layer_that_was_left_behind_is_named():
    model = Net(lambda m, x: m.head(m.hidden[0](x)), hidden=[nn.Linear(64, 64)], head=nn.Linear(64, 10))
    with pytest.raises(initcheck.InitcheckError, match="hidden is not registered"):
        check(model.to(DEVICE))


def test_nan_that_the_loss_would_assert_on_is_the_finding():
    model = mlp(40, scale=15).append(nn.Sigmoid()).to(DEVICE)
    assert "non-finite" in rules_of(check(model, targets=torch.ones(48, 10), loss=nn.BCELoss()))


def test_a_weight_that_is_not_finite_is_found():
    assert "uninitialized" in rules_of(check(edited(mlp(), "2.weight", lambda w: w[3].fill_(math.nan)).to(DEVICE)))


def test_setup_draws_the_cpus_weights_and_may_make_tensors(write, run_json):
    code = """
        import torch
        class Net(torch.nn.Linear):
            def __init__(self):
                super().__init__(64, 10)
                self.register_buffer("scale", None)
            def start(self):
                self.weight.normal_(0, 0.1)
                self.scale = torch.ones(10)
            def forward(self, x):
                return super().forward(x) * self.scale
        class Loss(torch.nn.BCEWithLogitsLoss):
            def __init__(self):
                super().__init__(torch.ones(10))
            def forward(self, scores, targets):
                return super().forward(scores, torch.ones_like(scores))
    """
    write("net.py", code)
    spec = write("net.yaml", FACTORY % "[start]" + "loss: net.py:Loss")
    ours, theirs = (run_json(spec, "--device", device)["parameters"][0]["mean"] for device in (DEVICE, "cpu"))
    assert ours == pytest.approx(theirs, rel=1e-4)


@pytest.mark.parametrize(("line", "drawn_on"), [("pass", DEVICE.type), ("self(torch.ones(1, 64))", "cpu")])
def test_a_large_model_is_built_on_the_device_unless_its_constructor_objects(write, cli, monkeypatch, line, drawn_on):
    monkeypatch.setattr(construct, "_LARGE", 20_000)
    code = f"""
        import torch
        class Net(torch.nn.Sequential):
            def __init__(self):
                super().__init__(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 64))
                {line}
                print("drawn on", self[2].weight.device.type)
    """
    write("net.py", code)
    result = cli("run", write("net.yaml", FACTORY % "[]"), "--device", DEVICE)
    assert result.exit_code == 0
    assert f"drawn on {drawn_on}" in result.stderr


def test_a_large_models_later_weights_never_touch_the_cpu_and_meta_stays_meta(write, cli, monkeypatch):
    monkeypatch.setattr(construct, "_LARGE", 20_000)
    code = """
        import torch
        class Told(torch.nn.Linear):
            def register_parameter(self, name, parameter):
                print("made on", parameter.device.type)
                super().register_parameter(name, parameter)
        def Net():
            layers = [torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 64), torch.nn.ReLU(), Told(64, 10)]
            with torch.device("meta"):
                Told(64, 64)
            return torch.nn.Sequential(*layers)
    """
    write("net.py", code)
    result = cli("run", write("net.yaml", FACTORY % "[]"), "--device", DEVICE)
    assert result.exit_code == 0
    assert re.findall(r"made on (\w+)", result.stderr) == [DEVICE.type] * 2 + ["meta"] * 2
