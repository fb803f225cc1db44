from collections.abc import Iterator

from initcheck.record import called
from initcheck.rules import remedy
from initcheck.rules.base import SYMPTOMS, Hit, rule
from initcheck.settings import Thresholds
from initcheck.structure import Structure

_CHANGE = 1e-3


@rule(explains=SYMPTOMS, needs=lambda model: model.adapters)
def active_adapter(model: Structure, limits: Thresholds) -> Iterator[Hit]:
    """A fresh LoRA adapter already changes the model.

    ## What it checks
    Two thin matrices in a row beside a frozen or pretrained layer, from peft or written by hand. An update
    of over 0.1% of that layer's output warns. Loaded or trained adapters are left out, and so are peft's
    that are subtracted from the base weight, such as PiSSA's.

    ## Why it matters
    Fine-tuning then starts from a damaged copy of the pretrained model.

    ## How to fix it
    Start B at zero; with peft, `init_lora_weights=True`.
    """
    for *_, matrix, position, change in model.adapters:
        fresh = matrix.trainable and not matrix.pretrained and matrix.name not in model.record.balanced_adapters
        if fresh and change > _CHANGE:
            place = matrix.name.removesuffix(".weight")
            message = f"{called(place)} changes its layer's output by {change:.1%} before any training"
            fix = f"nn.init.zeros_({remedy.tensor(matrix.name)})"
            yield Hit("warn", (place,), message, change, _CHANGE, fix, position, mild=change < 1)
