from collections.abc import Iterator

from initcheck.rules.base import SYMPTOMS, Hit, rule
from initcheck.settings import Thresholds
from initcheck.structure import Structure


@rule(explains=SYMPTOMS)
def batchnorm_statistics(model: Structure, limits: Thresholds) -> Iterator[Hit]:
    """A norm's running statistics are not valid.

    ## What it checks
    Running means and variances that are not finite, and variances that are negative or all zero.

    ## Why it matters
    Train mode never reads them, so training looks fine while evaluation gives NaN or huge values.

    ## How to fix it
    Call `reset_running_stats()`, and keep init routines away from buffers.
    """
    for name, problem in model.record.bad_statistics.items():
        fix = f"model.get_submodule({name.rpartition('.')[0]!r}).reset_running_stats()"
        yield Hit("fail", (name,), f"{name} {problem}, which breaks the model in eval mode", fix=fix)
