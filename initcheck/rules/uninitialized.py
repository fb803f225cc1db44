from collections.abc import Iterator
from functools import partial

from initcheck.record import Parameter
from initcheck.rules import remedy
from initcheck.rules.base import SYMPTOMS, Hit, Skipped, rule
from initcheck.settings import Thresholds
from initcheck.structure import Structure


@rule(explains={*SYMPTOMS, "batchnorm-statistics"})
def uninitialized(model: Structure, limits: Thresholds) -> Iterator[Hit]:
    """A parameter or buffer holds whatever was in memory.

    ## What it checks
    While initcheck builds a model, new memory is filled with NaN. Whatever still holds it was never
    written. A buffer that the forward pass writes before reading is scratch space, and passes. In a
    model that was already built, only NaN can be seen: pass `check` a function that builds it.

    ## Why it matters
    `torch.empty`, `torch.Tensor(n, m)` and `to_empty` often give zeros or small values by luck, so
    the model works on one machine and diverges on the next.

    ## How to fix it
    Initialize the tensor. After `to_empty`, that includes norms and non-persistent buffers.
    """
    record = model.record
    for name, read in record.unfilled.items():
        parameter = record.parameters.get(name)
        cause = "was never written" if record.build.watched else "holds NaN"
        message = f"{name} {cause}, so its values are whatever was in memory"
        yield Hit("fail" if read else "warn", (name,), message, fix=partial(_fill, model, name, parameter))
    if not record.build.watched and not record.unfilled:
        raise Skipped("the model was already built; pass a function that builds it")


def _fill(model: Structure, name: str, parameter: Parameter | None) -> str:
    if parameter is None:
        return f"model.get_buffer({name!r}).copy_(...)  # the values that __init__ gives it"
    if parameter.use.job in ("matrix", "recurrent", "embedding"):
        return remedy.redraw(model, parameter, like_peers=True)
    if len(parameter.shape) > 1:
        return f"nn.init.normal_({remedy.tensor(name)}, std=0.02)"
    return f"nn.init.{'ones_' if parameter.use.job == 'gain' else 'zeros_'}({remedy.tensor(name)})"
