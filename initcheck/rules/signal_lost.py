from collections.abc import Iterator
from functools import partial
from itertools import pairwise

from initcheck.rules import remedy
from initcheck.rules.base import Hit, Skipped, needs_forward, number, rule
from initcheck.settings import Thresholds
from initcheck.structure import Path, Structure


@rule(explains={"token-collapse", "gradient-flow", "gradient-band", "unstable-steps"})
def signal_lost(model: Structure, limits: Thresholds) -> Iterator[Hit]:
    """The activations no longer depend on the input.

    ## What it checks
    The spread across samples as a share of the activations' size, along the main path, less dropout's
    noise and pooling's share. Under 1e-3 of what came in (`signal`) fails, and under 20 times that warns.

    ## Why it matters
    Biases can hold the std steady while the input fades away, so every sample gets the same output.

    ## How to fix it
    Match the weights' scale to the activation, and start biases at 0.
    """
    needs_forward(model)
    if model.record.batch < 2:
        raise Skipped("the batch has one sample")
    if not model.record.varied_batch:
        raise Skipped("every sample in the batch is the same")
    varied = [path for path in model.main_paths if model.layers[path.layers[0]].signal != 0]
    if not varied:
        first = model.main_paths[0].layers[0]
        message = f"{model.layers[first].label} gives every sample the same values"
        yield Hit("fail", (model.blame(first),), message, 0, limits.signal, remedy.mend_layer(model, first), first)
    for path in varied:
        kept = kept_along(model, path)
        position, left = kept[-1]
        if left < 20 * limits.signal and not model.is_pretrained(position):
            fading = [at for (_, before), (at, share) in pairwise(kept) if share < 0.7 * before] or [position]
            layer = model.layers[position]
            message = (
                f"{f'only {number(left)}' if left else 'nothing'} of what reaches {layer.label} depends on the input"
            )
            fails = left < limits.signal and (path.wrapped or model.onward[path.layers[-1]] == model.end)
            by_table = left > 0 and len(fading) <= 2 and _from_small_table(model, path)
            fading = [path.layers[0]] if by_table else fading
            yield Hit(
                "fail" if fails and not by_table else "warn",
                tuple(map(model.blame, fading)),
                message,
                left,
                limits.signal * (1 if fails else 20),
                partial(remedy.mend_layer, model, fading[0]) if by_table else partial(remedy.mend_depth, model, fading),
                position,
            )


def _from_small_table(model: Structure, path: Path) -> bool:
    """Each row of a table gets its own gradient, so a small one grows into its place."""
    first = model.layers[path.layers[0]]
    return first.role == "embedding" and first.rms < 0.05 and bool(first.grad_norm)


def kept_along(model: Structure, path: Path) -> list[tuple[int, float]]:
    """Each hidden layer, and the share of its size that follows the input, relative to the first's."""
    kept: list[tuple[int, float]] = []
    expected = 0.0
    for position in path.layers:
        layer = model.layers[position]
        if not layer.finite or (position in model.heads and kept):
            break
        share = layer.signal / layer.rms if layer.rms else 0.0
        if not kept:
            expected = share
        elif (layer.role == "pool" or position in model.junctions) and share > 0 and kept[-1][1] > 0:
            expected = share / kept[-1][1]
        kept.append((position, share / expected if expected else 1.0))
    return kept or [(path.layers[0], 1.0)]
