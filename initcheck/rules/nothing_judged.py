from collections.abc import Iterator

from initcheck.rules.base import Hit, rule
from initcheck.settings import Thresholds
from initcheck.structure import Structure


@rule(anywhere=True)
def nothing_judged(model: Structure, limits: Thresholds) -> Iterator[Hit]:
    """No layer with weights was seen between the input and the loss.

    ## What it checks
    That the forward and gradient tests had something to judge.

    ## Why it matters
    A pass would mean nothing. TorchScript and C++ extensions hide their operations, and a model may
    also simply ignore its input.

    ## How to fix it
    Check the eager model, and make sure that the output depends on the input.
    """
    if not any(model.layers[position].parameters and model.layers[position].from_input for position in model.live):
        message = "no layer with weights was seen between the input and the loss, so little was checked"
        yield Hit("warn", (), message, 0, 1, "check the model before torch.jit.script, on an input that it reads")
