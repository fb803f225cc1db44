from collections.abc import Iterator

from initcheck.record import called
from initcheck.rules.base import Hit, rule
from initcheck.settings import Thresholds
from initcheck.structure import Structure

_SQUASHING = ("softmax", "sigmoid", "relu", "relu6")


@rule(explains={"gradient-flow", "gradient-band", "dead-relu", "activation-jump", "saturation", "class-prior"})
def squashed_logits(model: Structure, limits: Thresholds) -> Iterator[Hit]:
    """The loss wants logits, and gets them after a softmax, sigmoid or ReLU.

    ## What it checks
    The last operation before `cross_entropy` or `bce_with_logits`; and that `nll_loss` gets logs.

    ## Why it matters
    Those losses apply their own softmax or sigmoid. A second one shrinks the gradients and puts a high
    floor under the loss; a ReLU gives half the scores no gradient.

    ## How to fix it
    Return the last layer's output as it is.
    """
    loss = model.record.loss
    if loss.kind not in ("cross_entropy", "bce_with_logits", "nll") or (position := loss.scores) is None:
        return
    while model.layers[position].role in ("pool", "dropout") and model.feeding(position):
        position = model.feeding(position)[0]
    layer = model.layers[position]
    if loss.kind == "nll":
        if layer.role == "weight" or layer.traits.activation in _SQUASHING:
            message = f"nll_loss expects log-probabilities, and gets the output of {layer.label}"
            yield Hit("warn", (model.blame(position),), message, fix="return logits.log_softmax(-1)")
    elif layer.role == "activation" and layer.traits.activation in _SQUASHING:
        name, head = layer.traits.activation, model.blame(position)
        message = f"the scores of {called(head)} pass through {name} before {loss.kind}, which expects raw logits"
        yield Hit("warn", (head, *filter(None, [layer.module])), message, fix=f"return logits  # without the {name}")
