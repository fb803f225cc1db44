"""Builds that read a checkpoint, and end with or without its weights."""

import copy

import pytest
import torch
import transformers
from models import check, mlp, uneven
from torch import nn

import initcheck


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone, self.head = mlp(4)[:-1], nn.Linear(64, 10)

    def forward(self, x):
        return self.head(self.backbone(x))


@pytest.fixture(autouse=True)
def _saved(_seeded_in_a_scratch_folder):
    torch.save(Classifier().state_dict(), "saved.pt")


def saved(prefix=""):
    return {prefix + name: tensor for name, tensor in torch.load("saved.pt").items()}


def built(*steps):
    """The report on a classifier that these steps were applied to."""

    def build():
        model = Classifier()
        for step in steps:
            step(model)
        return model

    return check(build)


def lost(report):
    return [finding for finding in report.findings if finding.rule == "lost-checkpoint"]


def loading(state, part=""):
    return lambda model: model.get_submodule(part).load_state_dict(state(), strict=False)


def filtered(model):
    own = model.state_dict()
    model.load_state_dict(own | {name: tensor for name, tensor in saved("module.").items() if name in own})


def edited_in_place(model):
    own = model.state_dict()
    own["head.weight"].data.mul_(0.5)
    model.load_state_dict(own)


def drawing(draw, part=""):
    return lambda model: model.get_submodule(part).apply(lambda m: isinstance(m, nn.Linear) and draw(m.weight))


def copy_each(model, state):
    for name, tensor in state.items():
        model.state_dict()[name.removeprefix("module.")].copy_(tensor)


def each_prefix(model):
    state = saved()
    for prefix in ("", "module."):
        model.load_state_dict({prefix + name: tensor for name, tensor in state.items()}, strict=False)


def each_part(model):
    state = backbone_alone()
    for part in model.children():
        part.load_state_dict(state, strict=False)


def by_hand(model):
    model.load_state_dict(state := saved("module."), strict=False)
    copy_each(model, state)


def restored(put_back):
    def draw_all_and_restore_the_backbone(model):
        kept = copy.deepcopy(model.backbone.state_dict())
        drawing(nn.init.orthogonal_)(model)
        put_back(model.backbone, kept)

    return draw_all_and_restore_the_backbone


def backbone_alone():
    return {name.removeprefix("backbone."): tensor for name, tensor in saved().items() if "head" not in name}


def compiled_backbone():
    return {name.replace("backbone.", "backbone._orig_mod."): tensor for name, tensor in saved().items()}


@pytest.mark.parametrize(
    ("state", "part", "where"),
    [
        (lambda: saved("module."), "", ()),
        (lambda: {"epoch": 3, "state_dict": saved()}, "", ()),
        (backbone_alone, "", ("backbone",)),
        (compiled_backbone, "", ("backbone",)),
        (saved, "backbone", ("backbone",)),
    ],
)
def test_a_load_that_misses_fails_and_its_remedy_makes_the_names_fit(state, part, where):
    (finding,) = lost(built(loading(state, part)))
    assert (finding.severity, finding.where) == ("fail", where)

    def mended():
        exec(finding.fix, scope := {"state": state()})
        return scope["state"]

    report = built(loading(mended, part))
    assert not lost(report)
    assert report.structure.parameters["backbone.2.weight"].pretrained


@pytest.mark.parametrize(
    ("steps", "severity"),
    [
        ([loading(lambda: {"encoder.conv1.weight": torch.zeros(3, 3)})], "fail"),
        ([loading(saved), loading(lambda: saved("module."))], "warn"),
        ([each_prefix], None),
        ([by_hand], None),
        ([loading(backbone_alone, "backbone"), loading(dict, "head")], None),
        ([loading(saved), restored(lambda model, kept: model.load_state_dict(kept))], "note"),
        ([loading(saved), restored(copy_each)], "note"),
        ([lambda model: torch.fill_(input=torch.detach(input=model.head.bias), value=0)], None),
        ([loading(dict)], "warn"),
        ([filtered], "warn"),
        ([loading(saved)], None),
        ([edited_in_place], None),
        ([loading(backbone_alone, "backbone")], None),
        ([loading(lambda: saved("module.")), loading(saved)], None),
        ([each_part], None),
        ([loading(saved), loading(lambda: {"prompt": torch.zeros(3, 3)})], None),
        ([loading(lambda: {name: tensor for name, tensor in saved().items() if "head" in name})], None),
        ([drawing(nn.init.orthogonal_), loading(saved)], None),
        ([loading(saved), drawing(nn.init.orthogonal_), loading(saved)], None),
        ([loading(saved), drawing(lambda weight: weight.data[:2].zero_())], None),
        ([loading(saved), drawing(nn.init.xavier_normal_, "head")], "note"),
    ],
)
def test_what_counts_is_what_the_model_ends_with(steps, severity):
    assert [finding.severity for finding in lost(built(*steps))] == ([severity] if severity else [])


def test_a_network_that_is_taken_apart_after_the_load_is_still_named():
    def build():
        whole = Classifier()
        whole.load_state_dict(saved("module."), strict=False)
        return nn.Sequential(nn.Sequential(*whole.backbone), nn.Linear(64, 10))

    (finding,) = lost(check(build))
    assert (finding.where, finding.value) == (("0",), 4)


@pytest.mark.parametrize(
    "draw",
    [
        nn.init.kaiming_uniform_,
        nn.init.xavier_normal_,
        nn.init.orthogonal_,
        lambda weight: nn.init.trunc_normal_(weight, std=0.15, a=-0.3, b=0.3),
        lambda weight: nn.init.kaiming_normal_(weight.data),
        lambda weight: nn.init.orthogonal_(weight.data),
        lambda weight: weight.data.normal_(0, 0.15),
    ],
)
def test_loaded_weights_that_are_drawn_again_fail_and_are_judged_as_fresh(draw):
    report = built(loading(saved), drawing(draw))
    (finding,) = lost(report)
    assert (finding.severity, finding.value) == ("fail", 1)
    assert not any(matrix.pretrained for matrix in report.structure.matrices)


def test_new_layers_do_not_inherit_the_origin_of_layers_that_are_gone():
    def build():
        for _ in range(5):
            Classifier().load_state_dict(saved())
        return Classifier()

    report = check(build)
    assert not lost(report)
    assert not any(parameter.pretrained for parameter in report.structure.parameters.values())


def test_loading_is_left_as_it_was_when_the_build_raises():
    own = nn.Module.load_state_dict
    with pytest.raises(initcheck.InitcheckError, match="Missing key"):
        built(lambda model: model.load_state_dict({}))
    assert nn.Module.load_state_dict is own


@pytest.mark.parametrize("through_data", [False, True])
def test_a_model_from_transformers_that_is_drawn_again_is_seen_built_or_not(through_data):
    config = transformers.BertConfig(
        vocab_size=100, hidden_size=128, num_hidden_layers=2, num_attention_heads=2, intermediate_size=128
    )
    trained = transformers.BertForSequenceClassification(config)
    uneven(trained).save_pretrained("bert")
    batch = {"input_ids": torch.randint(100, (4, 8)), "labels": torch.randint(2, (4,))}

    def load():
        return transformers.BertForSequenceClassification.from_pretrained("bert")

    def wiped():
        return drawing(lambda weight: nn.init.normal_(weight.data if through_data else weight, std=0.02))(load())

    reports = [initcheck.check(model, batch) for model in (load, load(), wiped, wiped())]
    assert [[finding.severity for finding in lost(report)] for report in reports] == [[], [], ["fail"], ["warn"]]
    pooler = [report.structure.parameters["bert.pooler.dense.weight"].pretrained for report in reports]
    assert pooler == [True, True, False, through_data]
