"""The code for CUDA, run on CPU tensors that claim to be on a GPU. It shows nothing about a real one."""

import traceback
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from models import DEEP_MODELS, assert_same_figures, check
from torch import Tensor

from initcheck.probe import backward

PACKAGE = Path(backward.__file__).parents[1]


@contextmanager
def pretending():
    """Counts the calls that would wait for a device, by the line that made them."""
    waits = Counter()

    def counted(name):
        def call(tensor, *args, **kwargs):
            if tensor.is_cuda:
                caller = traceback.extract_stack(limit=2)[0]
                if Path(caller.filename).is_relative_to(PACKAGE):
                    waits[f"{caller.name}: {caller.line}"] += 1
            with torch._C.DisableTorchFunction():
                result = getattr(torch._C.TensorBase, name)(tensor, *args, **kwargs)
                if name == "cpu":
                    result = result.view_as(result)
                    result.fetched = True
            return result

        return call

    def numpy(tensor, **options):
        assert tensor.is_cpu
        return torch._C.TensorBase.numpy(tensor, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Tensor, "is_cpu", property(lambda tensor: hasattr(tensor, "fetched")))
        patch.setattr(Tensor, "is_cuda", property(lambda tensor: not tensor.is_cpu))
        patch.setattr(Tensor, "numpy", numpy)
        patch.setattr(backward, "divert", lambda *_: None)
        for name in ("item", "tolist", "cpu", "__bool__", "__float__", "__int__"):
            patch.setattr(Tensor, name, counted(name))
        yield waits


@pytest.mark.parametrize("kind", DEEP_MODELS)
def test_figures_agree_and_waits_do_not_grow_with_depth(kind):
    counts = []
    for depth in (2, 12):
        model, inputs = DEEP_MODELS[kind](depth)
        expected = check(model, inputs).to_dict()
        with pretending() as waits:
            report = check(model, inputs).to_dict()
        counts.append(waits)
        assert [f["rule"] for f in report["findings"]] == [f["rule"] for f in expected["findings"]]
        assert_same_figures(report, expected)
    assert counts[1] == counts[0]
    assert 0 < counts[0].total() <= (20 if kind == "gated" else 12)
