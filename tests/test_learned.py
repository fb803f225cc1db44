"""`fix` throws no training away, and takes no fresh model for a trained one."""

import copy

import pytest
import torch
from models import Net, he, loaded, mlp, same, snapshot
from torch import nn
from torch.nn import functional as F

import initcheck
from initcheck.probe.alignment import alignment, label_fit
from initcheck.record import Use


def labelled():
    inputs = torch.randn(256, 64)
    return inputs, inputs[:, :10].argmax(1)


def by_default(classes=10):
    return nn.Sequential(*(part for _ in range(3) for part in (nn.Linear(64, 64), nn.ReLU())), nn.Linear(64, classes))


def trained(model, inputs, targets, steps, rate):
    optimizer = torch.optim.Adam(model.parameters(), rate)
    for _ in range(steps):
        F.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def assert_kept(model, *batch):
    before = snapshot(model)
    recipe = initcheck.fix(model, *batch, loss="cross_entropy")
    assert same(snapshot(model), before)
    assert "0.weight" in recipe.kept
    assert "signs of training" in repr(recipe)


def test_layers_that_line_up_are_kept_without_labels_or_history():
    inputs, targets = labelled()
    assert_kept(copy.deepcopy(trained(by_default(), inputs, targets, 30, 2e-3)), inputs)


def test_a_model_that_fits_its_labels_is_kept():
    inputs, targets = labelled()
    model, inputs, targets = by_default(), inputs[:48], targets[:48]
    with torch.no_grad():  # least squares moves the head alone
        features = F.pad(model[:-1](inputs), (0, 1), value=1)
        solution = torch.linalg.pinv(features) @ (5.0 * F.one_hot(targets))
        model[-1].weight.copy_(solution[:-1].T)
        model[-1].bias.copy_(solution[-1])
    assert_kept(model, inputs, targets)


@pytest.mark.parametrize("loss", ["mse", F.l1_loss])
def test_a_model_that_fits_real_values_is_kept(loss):
    model, inputs = mlp(4, scale=0.3), torch.randn(16, 64)
    targets = model(inputs).detach() - model[-1].bias.detach()
    model[-1].bias.data = targets.std() * torch.randn(10) / 5
    recipe = initcheck.fix(model, inputs, targets, loss)
    expected = 1 - F.mse_loss(model(inputs), targets) / targets.var(0).mean()
    assert recipe.before.structure.record.loss.explained == pytest.approx(expected.item(), rel=1e-4)
    assert "0.weight" in recipe.kept


@pytest.mark.parametrize(
    "forward", [lambda m, x: x + m.body(x), lambda m, x: x + 0.1 * m.body(x)], ids=["sum", "tenth"]
)
def test_an_answer_that_goes_round_the_weights_is_no_sign_of_training(forward):
    model, clean = Net(forward, body=mlp(8, scale=0.1)[:-2]), torch.randn(48, 64)
    recipe = initcheck.fix(model, clean + torch.randn(48, 64) / 10, clean, "mse")
    assert recipe.before.structure.record.loss.explained > 0.9
    assert (recipe.kept, "body.0.weight" in recipe.choices) == ((), True)


def test_a_copy_that_has_begun_to_tell_its_classes_apart_is_kept():
    targets = torch.arange(256) % 10
    inputs = torch.randn(10, 64)[targets] + torch.randn(256, 64)
    model = copy.deepcopy(trained(by_default(), inputs, targets, 8, 3e-4))
    assert F.cross_entropy(model(inputs), targets) > 2.2
    assert_kept(model, inputs, targets)


def test_a_copied_body_that_amplifies_its_data_is_kept_under_a_new_head():
    targets = torch.arange(256) % 10
    inputs = torch.randn(10, 128)[targets] + torch.randn(256, 128)
    model = copy.deepcopy(trained(mlp(7, width=128), inputs, targets, 25, 5e-4))
    nn.init.normal_(model[-1].weight, std=3)
    body = snapshot(model[:-1])
    recipe = initcheck.fix(model, inputs, targets, "cross_entropy")
    assert same(snapshot(model[:-1]), body)
    assert "0.weight" in recipe.kept
    assert model[-1].weight.std() < 0.3


@pytest.mark.parametrize(
    ("forward", "mean"), [(lambda m, x: m.fc(2 * x).relu(), 0), (lambda m, x: m.fc(x).relu(), 0.04)]
)
def test_a_constant_factor_or_a_mean_is_no_sign_of_training(forward, mean):
    model = nn.Sequential(*(Net(forward, fc=he(nn.Linear(64, 64))) for _ in range(12)), nn.Linear(64, 10))
    for block in model[:-1]:
        block.fc.weight.data += mean
    assert "1.fc.weight" in initcheck.fix(model, *labelled(), "cross_entropy").choices


def test_a_mean_that_each_sample_rides_on_is_no_sign_of_training():
    model = mlp(8, nn.Tanh, width=128)
    for layer in model[::2]:
        nn.init.normal_(layer.weight, 0.05, 0.25)
    assert initcheck.fix(model, torch.randn(64, 128), loss="cross_entropy").after.verdict == "pass"


def test_nan_in_the_batch_costs_no_weights():
    model, (inputs, targets) = by_default(), labelled()
    inputs[0, 0], before = torch.nan, snapshot(model)
    assert initcheck.fix(model, inputs, targets, "cross_entropy").after.verdict == "fail"
    assert same(snapshot(model), before)


def test_a_prototype_model_that_fits_its_labels_is_kept():
    targets, centres = torch.arange(200) % 20, torch.randn(20, 64)
    model = Net(lambda m, x, examples: -1e5 * torch.cdist(m.body(x), m.body(examples)), body=mlp(8, scale=0.3)[:-2])
    recipe = initcheck.fix(model, (centres[targets] + torch.randn(200, 64) / 9, centres), targets, "cross_entropy")
    assert "body.0.weight" in recipe.kept


def test_scores_against_prototypes_are_no_sign_of_training():
    targets, centres = torch.arange(200) % 20, torch.randn(20, 64)
    model = Net(lambda m, x, examples: -torch.cdist(m.body(x), m.body(examples)), body=mlp(8, scale=0.3)[:-2])
    recipe = initcheck.fix(model, (centres[targets] + torch.randn(200, 64) / 3, centres), targets, "cross_entropy")
    assert recipe.before.structure.record.loss.fit > 6
    assert "body.0.weight" in recipe.choices


@pytest.mark.parametrize("classes", [6, 10, 100])
def test_a_fresh_head_fits_clustered_classes_by_one_standard_error(classes):
    labels = torch.randint(classes, (300,))
    features = torch.randn(classes, 16)[labels].relu() + 3
    fits = [label_fit(nn.Linear(16, classes)(features).detach(), labels, labels.bincount()) for _ in range(200)]
    assert 0.8 < torch.tensor(fits).square().mean().sqrt() < 1.2
    assert label_fit(F.one_hot(labels), labels, labels.bincount()) == pytest.approx(min(classes, 32) - 1)


def test_many_small_steps_are_kept():
    inputs, targets = labelled()
    assert_kept(trained(by_default(), inputs, targets, 60, 1e-5), inputs)


@pytest.mark.parametrize("copied", [True, False])
def test_an_overfitted_head_is_kept_on_data_that_it_gets_wrong(copied):
    inputs, targets = labelled()
    model = trained(by_default(2), inputs, targets % 2, 100, 2e-3)
    assert_kept(copy.deepcopy(model) if copied else model, inputs, 1 - targets % 2)


@pytest.mark.parametrize("steps", [0, 45])
def test_layers_on_a_pretrained_body_are_kept_once_they_are_trained(steps):
    inputs, targets = labelled()
    model = nn.Sequential(loaded(mlp()[:-1]), *by_default())
    recipe = initcheck.fix(trained(model, inputs, targets, steps, 2e-3), inputs, loss="cross_entropy")
    assert "3.weight" in (recipe.kept if steps else recipe.choices)


@pytest.mark.parametrize("classes", [2, 10])
def test_a_new_head_on_a_briefly_trained_body_is_repaired(classes):
    inputs, targets = labelled()
    model = trained(by_default(), inputs, targets, 30, 2e-3)
    model[-1] = nn.Linear(64, classes)
    nn.init.normal_(model[-1].weight, std=30)
    body = snapshot(model[:-1])
    recipe = initcheck.fix(model, inputs, loss="cross_entropy")
    assert same(snapshot(model[:-1]), body)
    assert (recipe.before.verdict, recipe.after.verdict) == ("fail", "warn")


@pytest.mark.parametrize("reset", [nn.Linear.reset_parameters, lambda layer: he(layer, 0.1)])
def test_a_model_that_was_trained_and_then_reset_is_repaired(reset):
    model = trained(mlp(), *labelled(), 60, 1e-3)
    for layer in model[::2]:
        reset(layer)
    recipe = initcheck.fix(model, *labelled(), "cross_entropy")
    assert (recipe.after.verdict, recipe.kept) == ("pass", ())


def test_a_lucky_guess_at_sorted_labels_is_no_training():
    model = mlp(scale=10)
    model[-1].bias.data[3] = 1e5
    recipe = initcheck.fix(model, torch.randn(48, 64), torch.full((48,), 3), "cross_entropy")
    assert recipe.before.structure.record.loss.value == 0
    assert "0.weight" in recipe.choices


def test_a_fresh_model_that_happens_to_tell_two_classes_apart_is_repaired():
    targets = torch.arange(256) % 2
    inputs, leads = torch.randn(256, 20) + 2 * targets[:, None] - 1, []
    for _ in range(12):
        model = nn.Sequential(he(nn.Linear(20, 64), 1e3), nn.ReLU(), he(nn.Linear(64, 2), 1e-3))
        recipe = initcheck.fix(model, inputs, targets, "cross_entropy")
        assert "0.weight" in recipe.choices
        leads.append(recipe.before.structure.record.loss.lead)
    assert max(leads) > 0.1


@pytest.mark.parametrize("odd", ["float64 by default", "inference", "sparse", "flat"])
def test_odd_tensors_do_not_stop_a_repair(odd, request):
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    torch.set_default_dtype(torch.float64 if odd == "float64 by default" else torch.float32)
    with torch.inference_mode(odd == "inference"):
        extra = nn.Parameter(torch.eye(64).to_sparse() if odd == "sparse" else torch.randn(4096) * 1e-3, odd == "flat")
    first = (lambda m, x: F.linear(x, m.extra.view(64, 64)).relu()) if odd == "flat" else lambda m, x: x
    model = nn.Sequential(Net(first, extra=extra), *mlp(6, scale=0.1))
    assert initcheck.fix(model, torch.randn(48, 64), loss="cross_entropy").after.verdict == "pass"


DRAWS = {
    "normal": nn.init.normal_,
    "positive": nn.init.uniform_,
    "heavy tails": torch.Tensor.cauchy_,
    "orthogonal": nn.init.orthogonal_,
    "tiny": lambda w: nn.init.normal_(w, std=1e-12),
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
@pytest.mark.parametrize("shapes", [((64, 64), (10, 64)), ((200, 30), (100, 200))], ids=str)
def test_independent_draws_line_up_by_one_standard_error(draw, shapes):
    pairs = [[draw(torch.empty(shape)) for shape in shapes] for _ in range(60)]
    scores = torch.tensor([alignment(first, Use(), second, Use()) for first, second in pairs])
    assert 0.6 < scores.square().mean().sqrt() < 1.5


def test_weights_that_were_built_alike_are_not_taken_for_trained():
    weight, other = torch.randn(2, 64, 64)
    assert alignment(weight, Use(), weight.T + 0.3 * other, Use()) > 20
    blocks = torch.block_diag(*torch.ones(4, 16, 16))
    assert alignment(weight * blocks, Use(), other * blocks, Use()) is None
    assert alignment(weight, Use(), 0.1 * weight.T, Use()) is None
    assert alignment(torch.cat([weight, -weight]), Use(), torch.cat([other, -other], 1), Use()) is None
