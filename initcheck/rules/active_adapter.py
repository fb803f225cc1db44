from collections.abc import Iterator

from initcheck.rules import remedy
from initcheck.rules.base import Hit, rule
from initcheck.settings import Thresholds
from initcheck.structure import Structure

_CHANGE = 1e-3


@rule(needs="adapters")
def active_adapter(model: Structure, limits: Thresholds) -> Iterator[Hit]:
    """A fresh LoRA adapter already changes the model.

    ## What it checks
    In a peft model, each adapter's update against its base layer's output: over 0.1% warns. Adapters
    that are subtracted from the base weight, such as PiSSA's, and loaded ones are left out.

    ## Why it matters
    Fine-tuning then starts from a damaged copy of the pretrained model.

    ## How to fix it
    Start B at zero: `init_lora_weights=True`.
    """
    for module, change in model.record.adapters.items():
        weight = model.parameters.get(f"{module}.weight")
        if change > _CHANGE and weight and weight.trainable and not weight.pretrained:
            message = f"{module} changes its layer's output by {change:.1%} before any training"
            yield Hit("warn", (module,), message, change, _CHANGE, f"nn.init.zeros_({remedy.tensor(weight.name)})")
