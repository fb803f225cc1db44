from collections.abc import Iterator
from functools import partial

from initcheck.record import Layer
from initcheck.rules import remedy
from initcheck.rules.base import Hit, ratio, rule
from initcheck.settings import Thresholds
from initcheck.structure import Structure

_COSINE = 0.99


@rule(explains={"gradient-band"})
def token_collapse(model: Structure, limits: Thresholds) -> Iterator[Hit]:
    """The tokens of a sequence have become copies of each other.

    ## What it checks
    The mean cosine between the tokens of one sample, on the main path after attention: over 0.99 warns.

    ## Why it matters
    Attention averages tokens. Once they are alike, queries and keys get almost no gradient. Deep
    post-norm Transformers do this while their std stays at 1.

    ## How to fix it
    Shrink the last layer of each residual branch, or put the norms first.
    """
    attending = [position for position, layer in enumerate(model.layers) if layer.role == "attention"]
    for path in model.main_paths if attending else ():
        sequences = [p for p in path.layers if len(model.layers[p].shape) == 3 and model.layers[p].role == "sum"]
        alike = [p for p in sequences if p > attending[0] and _cosine(model.layers[p]) > _COSINE]
        collapsed = alike and alike[-1] == sequences[-1] and _cosine(model.layers[sequences[0]]) < _COSINE
        if collapsed and not model.is_pretrained(alike[-1]):
            cosine = _cosine(model.layers[alike[-1]])
            message = f"from {model.layers[alike[0]].label} on the tokens are alike, and end with cosine {cosine:.4f}"
            fix = partial(remedy.mend_depth, model, alike)
            yield Hit("warn", tuple(map(model.blame, alike)), message, cosine, _COSINE, fix, alike[0])


def _cosine(layer: Layer) -> float:
    return 1 - ratio(layer.profile.token_spread, layer.rms) ** 2
