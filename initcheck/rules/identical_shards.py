from collections.abc import Iterator

from initcheck.rules.base import SYMPTOMS, Hit, rule
from initcheck.settings import Thresholds
from initcheck.structure import Structure


@rule(explains={"symmetry", *SYMPTOMS}, needs=lambda model: model.record.ranks)
def identical_shards(model: Structure, limits: Thresholds) -> Iterator[Hit]:
    """Different ranks drew the same values for their shards of a weight.

    ## What it checks
    Under FSDP2, each rank's part of every random matrix against the other ranks' parts.

    ## Why it matters
    With N ranks, every unit then has N - 1 exact copies.

    ## How to fix it
    On a CPU, seed each rank differently before initializing sharded weights.
    """
    ranks = model.record.ranks
    for name in ranks.twin_shards if ranks else ():
        message = f"the shards of {name} are the same on different ranks, so its units are copies"
        yield Hit("fail", (name,), message, fix="torch.manual_seed(seed + torch.distributed.get_rank())")
