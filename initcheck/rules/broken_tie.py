from collections.abc import Iterator

from initcheck.rules import remedy
from initcheck.rules.base import Hit, rule
from initcheck.settings import Thresholds
from initcheck.structure import Structure


@rule(in_code=True)
def broken_tie(model: Structure, limits: Thresholds) -> Iterator[Hit]:
    """Weights that were tied while the model was built have come apart.

    ## What it checks
    Parameters that were assigned to several layers, and are different tensors by the end of the build.

    ## Why it matters
    `to_empty` and `.to("meta")` give every layer its own copy. The model then has more parameters
    than intended, and an init routine that fills the shared weight once leaves the other copy empty.

    ## How to fix it
    Tie them again after `to_empty`.
    """
    for first, *others in model.record.build.broken_ties:
        module, _, attribute = others[0].rpartition(".")
        fix = f"model.get_submodule({module!r}).{attribute} = {remedy.tensor(first)}  # after to_empty"
        yield Hit("fail", (*others, first), f"{others[0]} was tied to {first} and no longer is", fix=fix)
