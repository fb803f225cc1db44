import math
from collections.abc import Iterator

from initcheck.record import called
from initcheck.rules import remedy
from initcheck.rules.base import Hit, number, rule
from initcheck.settings import Thresholds
from initcheck.structure import Structure

_GAP = 0.15  # nats
_WITHIN_CUSTOM = 30  # times chance: the term's weight is unknown, and a sampled one does without a prior


@rule(explains={"initial-loss"})
def class_prior(model: Structure, limits: Thresholds) -> Iterator[Hit]:
    """The output bias ignores how common each class is.

    ## What it checks
    With `class_prior` in the spec, or real targets that are clearly uneven: the model's mean prediction
    against those frequencies. It warns when the gap adds half again to the loss at chance. Of a custom
    loss, the largest binary cross-entropy is judged, however it is reduced, from 30 times chance: with no bias, that
    is where under 0.3% of the targets are positive.

    ## Why it matters
    The first steps go to learning the frequencies, and the large early gradients can upset the rest.

    ## How to fix it
    Set the output bias to the log of each frequency, or to the logit of a single rate.
    """
    loss = model.record.loss
    if loss.prior is None or loss.prior_gap is None or loss.scores is None:
        return
    chance = -sum(share * math.log(share) for share in loss.prior if share)
    limit = max(_GAP, chance * (_WITHIN_CUSTOM if loss.kind == "custom" else 0.5))
    if loss.prior_gap > limit:
        head = model.blame(loss.scores)
        message = (
            f"{called(head)} ignores that one class makes up {max(loss.prior):.1%}, "
            f"which adds {number(loss.prior_gap)} to the loss"
        )
        values = [round(math.log(max(share, 1e-6)), 2) for share in loss.prior]
        if f"{head}.bias" not in model.parameters:
            fix = "add a bias to the output, and start it at the log of each class's frequency"
        elif not loss.over_classes:
            fix = f"nn.init.constant_({remedy.tensor(f'{head}.bias')}, {values[1] - values[0]:.2f})"
        else:
            logs = f"torch.tensor({values})" if len(values) <= 10 else "class_frequencies.log()"
            fix = f"{remedy.tensor(f'{head}.bias')}.data.copy_({logs})"
        yield Hit("warn", (head,), message, loss.prior_gap, limit, fix, loss.scores)
