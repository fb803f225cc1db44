from collections.abc import Iterator

from initcheck.rules.base import Hit, Skipped, rule
from initcheck.settings import Thresholds
from initcheck.structure import Structure

# What the layer does, and the usual remedy.
_WAYS = {
    "attention": ("attends across the batch", "batch_first=True"),
    "recurrence": ("steps through the batch", "batch_first=True"),
    "axis": ("works along the batch axis", "dim=-1"),
    "pooling": ("pools over the batch", "x.mean(1)"),
    "broadcast": ("broadcasts each sample against every other", "a[:, None] + b[:, None]"),
    "reshape": ("reshapes where it should transpose", "x.transpose(0, 1)"),
}


@rule(in_code=True)
def sample_leak(model: Structure, limits: Thresholds) -> Iterator[Hit]:
    """One sample's output depends on the other samples in its batch.

    ## What it checks
    When attention, a recurrence, a softmax, a mean, a broadcast or a reshape works along an axis of the batch's
    size, the model runs twice in eval mode with the other samples changed. BatchNorm does not count.

    ## Why it matters
    The layer mixes samples instead of positions. The usual cause is `batch_first=False`, PyTorch's default.

    ## How to fix it
    Pass `batch_first=True`, or transpose.

    ## When it is fine
    If the model takes (time, batch, ...), say so with `batch_axis: 1`. For a given batch that could be
    time or a graph's nodes, and for a mean or a broadcast over the batch, this only warns.
    """
    if leak := model.record.leak:
        if leak.change is None:
            raise Skipped("in eval mode the model gave no output to compare")
        does, fix = _WAYS[leak.how]
        message = (
            f"{leak.module or 'the model'} {does}: a sample's output moves by {leak.change:.0%} when the others change"
        )
        yield Hit(
            "fail" if leak.certain else "warn",
            (leak.module or model.blame(max(model.seen.sinks, default=0)),),
            message,
            leak.change,
            1e-3,
            f"{fix}  # or batch_axis=1, if axis 0 of the input is time",
        )
    elif model.record.batch < 2:
        raise Skipped("the batch has one sample")
