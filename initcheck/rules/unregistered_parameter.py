from collections.abc import Iterator

from initcheck.rules.base import Hit, rule
from initcheck.settings import Thresholds
from initcheck.structure import Structure


@rule(in_code=True)
def unregistered_parameter(model: Structure, limits: Thresholds) -> Iterator[Hit]:
    """The forward pass uses a parameter that `model.parameters()` does not list.

    ## What it checks
    Every tensor that needs a gradient and is held in a plain list, dict or attribute of a module.
    One that is used only under `no_grad`, as a teacher is, or not at all, is left out.

    ## Why it matters
    No optimizer updates it, no checkpoint stores it, and `model.to` leaves it behind.

    ## How to fix it
    Hold layers in `nn.ModuleList` or `nn.ModuleDict`, and tensors in `nn.Parameter`.
    """
    for name in model.record.unregistered:
        attribute = name.rpartition(".")[2]
        message = f"{name} holds weights that the model uses but does not register, so they never train"
        yield Hit("fail", (name,), message, fix=f"self.{attribute} = nn.ModuleList(...)  # or nn.Parameter(...)")
