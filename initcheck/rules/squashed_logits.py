import math
from collections.abc import Iterator

from initcheck.record import Loss, called
from initcheck.rules.base import Hit, number, ratio, rule
from initcheck.settings import Thresholds
from initcheck.structure import Structure

_SQUASHING = ("softmax", "sigmoid", "relu", "relu6")
_LEAST_SCALE = 1.4  # the mildest temperature in use, 0.5, gives 2
_FEW_CLASSES = 7


@rule(
    explains={"gradient-flow", "gradient-band", "dead-relu", "activation-jump", "saturation", "class-prior"},
    in_code=True,
)
def squashed_logits(model: Structure, limits: Thresholds) -> Iterator[Hit]:
    """The loss wants logits, and gets them after a softmax, sigmoid or ReLU, or gets bare cosines.

    ## What it checks
    The last operation before `cross_entropy` or `bce_with_logits`; and that `nll_loss` gets logs. Cosines over eight
    or more classes need a scale of more than 1.4, which is estimated from the gradients.

    ## Why it matters
    Those losses apply their own softmax or sigmoid. A second one shrinks the gradients and puts a high
    floor under the loss; a ReLU gives half the scores no gradient. Cosines lie between -1 and 1, so
    without a scale they leave that floor too. The usual causes are a temperature that multiplies where it should
    divide, and a log-scale that starts at 0.07 in place of log(1 / 0.07).

    ## How to fix it
    Return the last layer's output as it is. Divide cosines by a temperature of 0.05 to 0.1.
    """
    loss = model.record.loss
    yield from _bare_cosines(model, loss.term or loss)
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


def _bare_cosines(model: Structure, loss: Loss) -> Iterator[Hit]:
    """While the predictions are even, a vector's gradient is the scale times its target's distance from the others."""
    if not (loss.over_classes and loss.value and loss.at_zero and loss.scores is not None):
        return
    layers, between = model.record.start.layers, model.upstream((loss.scores,), up_to=("norm", "activation"))
    sources = [layers[p] for p in between if layers[p].role in ("norm", "activation") or not layers[p].parents]
    even = loss.at_zero > math.log(_FEW_CLASSES) and abs(loss.value - loss.at_zero) < _LEAST_SCALE
    if not (even and all(layer.has_unit_length for layer in sources) and (pushed := layers[loss.scores].grad_norm)):
        return
    own = [p for p in model.parameters.values() if p.use.layer in between]
    matrices = [p for p in own if p.use.job == "matrix"]
    if any(p.use.direct or len(layers[model.place(p)].parameters) > 1 for p in matrices):  # their lengths can grow
        return
    distance = 1.0 if matrices else min(layer.profile.spread * math.sqrt(layer.units) for layer in sources)
    pulled = max(layer.grad_norm or 0 for layer in sources)
    if 0 < (scale := ratio(pulled / pushed, distance)) < _LEAST_SCALE:
        where = tuple(p.name for p in own if p.size == 1)
        message = f"the scores are cosines times about {number(scale)}, so the loss cannot fall far"
        fix = "scores = cosines / 0.07  # a learned log-scale starts at math.log(1 / 0.07)"
        yield Hit("warn", where, message, scale, _LEAST_SCALE, fix, loss.scores, "cosines", mild=True)
