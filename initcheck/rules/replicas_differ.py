from collections.abc import Iterator

from initcheck.rules import remedy
from initcheck.rules.base import Hit, rule
from initcheck.settings import Thresholds
from initcheck.structure import Structure


@rule(needs=lambda model: model.record.ranks)
def replicas_differ(model: Structure, limits: Thresholds) -> Iterator[Hit]:
    """Ranks hold different values for a weight that should be the same on all.

    ## What it checks
    Under DDP or FSDP2, every replicated parameter across the ranks.

    ## Why it matters
    Averaged gradients move all replicas alike, so the difference never goes away.

    ## How to fix it
    Initialize before wrapping the model, or broadcast the weight from rank 0.
    """
    ranks = model.record.ranks
    for name in ranks.split_replicas if ranks else ():
        fix = f"torch.distributed.broadcast({remedy.tensor(name)}.data, src=0)"
        yield Hit("fail", (name,), f"{name} differs between ranks that should hold the same copy", fix=fix)
