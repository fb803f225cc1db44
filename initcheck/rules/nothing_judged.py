from collections.abc import Iterator

from initcheck.rules.base import Hit, Skipped, needs_whole_pass, rule
from initcheck.settings import Thresholds
from initcheck.structure import Structure


@rule(anywhere=True, in_code=True)
def nothing_judged(model: Structure, limits: Thresholds) -> Iterator[Hit]:
    """Few or no layers with weights were seen between the input and the loss.

    ## What it checks
    That the forward and gradient tests had something to judge. A matrix that gets a gradient and was never
    seen in use is hidden. It warns when most weights are hidden, and lists fewer as skipped.

    ## Why it matters
    A pass would mean little. `torch.vmap`, `torch.func` and C++ extensions hide their
    operations, and a model may also simply ignore its input.

    ## How to fix it
    Check the model without them, or the hidden part by itself, and make sure that the output depends on the input.
    """
    needs_whole_pass(model)
    reached = [p for p in model.parameters.values() if len(p.shape) > 1 and p.grad_norm is not None]
    hidden = [p for p in reached if p.use.job == "hidden"]
    modules = tuple(dict.fromkeys(p.module for p in hidden))
    if not any(model.layers[position].parameters and model.layers[position].from_input for position in model.live):
        message = "no layer with weights was seen between the input and the loss, so little was checked"
        yield Hit("warn", (), message, 0, 1, "check the model without vmap, on an input that it reads")
    elif hidden and (share := sum(p.size for p in hidden) / sum(p.size for p in reached)) > 0.5:
        message = (
            f"{share:.0%} of the weights are used by code that cannot be followed, so their layers were not checked"
        )
        yield Hit("warn", modules, message, share, 0.5, "check that part by itself, without vmap")
    elif hidden:
        others = f" and {len(modules) - 1} more" * (len(modules) > 1)
        raise Skipped(f"{modules[0]}{others} ran in code that cannot be followed")
