import warnings

import pytest
import torch
from models import CONFIGS, DEEP_MODELS, check, mlp

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("config", sorted(CONFIGS.glob("*.yaml")), ids=lambda path: path.stem)
def test_verdicts_and_figures_agree_with_the_cpu(run_json, config):
    on_cpu, on_gpu = run_json(config), run_json(config, "--device", "cuda")
    assert (on_gpu["verdict"], on_gpu["device"]) == (on_cpu["verdict"], "cuda:0")
    assert [layer["std"] for layer in on_gpu["layers"]] == pytest.approx(
        [layer["std"] for layer in on_cpu["layers"]], rel=0.02
    )


@pytest.mark.parametrize("kind", DEEP_MODELS)
def test_synchronizations_do_not_grow_with_depth(kind):
    def synchronizations(depth):
        model, inputs = (part.cuda() for part in DEEP_MODELS[kind](depth))
        check(model, inputs)
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                check(model, inputs)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return len(caught)

    assert 0 < synchronizations(40) <= synchronizations(4) + 5


def test_the_gpus_random_state_is_kept():
    model = mlp().insert(2, torch.nn.Dropout()).cuda()
    before = torch.cuda.get_rng_state()
    check(model)
    assert torch.equal(torch.cuda.get_rng_state(), before)
