from collections.abc import Iterator

from initcheck.rules.base import Hit, rule
from initcheck.settings import Thresholds
from initcheck.structure import Structure


@rule(explains={"activation-drift"}, in_code=True)
def repeated_block(model: Structure, limits: Thresholds) -> Iterator[Hit]:
    """One block is listed several times.

    ## What it checks
    A module with weights that a container holds under several numbers.

    ## Why it matters
    `[Block()] * n` repeats one object, so the model has one block's weights instead of n.

    ## How to fix it
    Write `[Block() for _ in range(n)]`. To share weights on purpose, call one block in a loop.
    """
    for name, others in model.record.repeated.items():
        if name.rpartition(".")[2].isdigit():
            count = len(others) + 1
            message = f"{name} is listed {count} times, so those blocks share one set of weights"
            yield Hit("warn", (name, *others), message, count, 1, f"[Block() for _ in range({count})]")
