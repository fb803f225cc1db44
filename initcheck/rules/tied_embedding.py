from collections.abc import Iterator

from initcheck.rules import remedy
from initcheck.rules.base import Hit, number, rule
from initcheck.settings import Thresholds
from initcheck.structure import Structure

_LOGIT_STD = 2.0


@rule(explains={"initial-loss", "activation-jump", "dtype-range", "unstable-steps"})
def tied_embedding(model: Structure, limits: Thresholds) -> Iterator[Hit]:
    """An embedding table also serves as the head, and is too large for that.

    ## What it checks
    The std of the logits that a tied table gives: over 2 warns.

    ## Why it matters
    `nn.Embedding` draws from N(0, 1). As a head that gives logits of std sqrt(width), and a first
    loss many times chance.

    ## How to fix it
    Size the table as a head, at std 0.02, or scale the logits down.
    """
    for position in sorted(model.heads):
        table, head = model.matrix_at(position), model.layers[position]
        if table is None or table.use.job != "embedding" or table.pretrained:
            continue
        if model.end in model.children[position] and head.std > _LOGIT_STD:
            message = (
                f"{table.name} (std {number(table.std)}) is also the head, and gives logits of std {number(head.std)}"
            )
            fix = f"nn.init.normal_({remedy.tensor(table.name)}, std={min(0.02, table.std / head.std):.2g})"
            yield Hit("warn", (table.name, *table.aliases), message, head.std, _LOGIT_STD, fix)
