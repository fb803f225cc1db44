from collections.abc import Iterator

from initcheck.record import Misfit, called
from initcheck.report.words import counted
from initcheck.rules.base import Hit, Severity, rule
from initcheck.settings import Thresholds
from initcheck.structure import Structure

_MOST = 0.75  # of the loaded matrices; drawing the top half of a network anew is a known method
_FEWEST = 4  # fewer may be a head


@rule(in_code=True)
def lost_checkpoint(model: Structure, limits: Thresholds) -> Iterator[Hit]:
    """Weights were read from a checkpoint, and the model does not have them.

    ## What it checks
    While initcheck builds a model: a `load_state_dict` that fills nothing, or that skips most weights over a prefix of
    their names; and three quarters of the loaded matrices, and four at least, being drawn again. A load that is given
    nothing new warns, and so does one that misses layers which an earlier load had filled. In a model that was already
    built, it warns when as many of those that transformers loaded look freshly drawn.

    ## Why it matters
    Fine-tuning then starts from random weights, and nothing says so. The usual causes are `strict=False` with the
    `module.` prefix of DDP, and `self.apply(init)` after the backbone was loaded.

    ## How to fix it
    Rename the keys, and assert on what `load_state_dict` returns. Initialize only the new layers.

    ## When it is fine
    Drawing a few loaded layers again gets a note. For a baseline that is meant to be random, add an ignore.
    """
    yield from map(_not_loaded, model.record.build.misfits)
    matrices = [p for p in model.parameters.values() if len(p.shape) > 1]
    if not (lost := [p for p in matrices if p.name in model.record.overwritten]):
        return
    loaded = sum(p.pretrained or p.name in model.record.overwritten for p in matrices)
    certain, share = model.record.build.watched, len(lost) / loaded
    severity: Severity = "note" if share < _MOST or len(lost) < _FEWEST else "fail" if certain else "warn"
    what = "were drawn again after loading" if certain else "look freshly drawn"
    fix = "" if severity == "note" else "model.head.apply(init)  # on the new layers alone, or before loading"
    message = f"{len(lost)} of the {loaded} loaded matrices {what}"
    yield Hit(severity, tuple(p.name for p in lost), message, share, _MOST, fix, kind="overwritten")


def _not_loaded(misfit: Misfit) -> Hit:
    whose = called(misfit.module) or "the model"
    theirs, ours = misfit.theirs, misfit.ours
    why, fix = {
        "renamed": (
            f"the checkpoint has {theirs + misfit.ending!r} for {ours + misfit.ending!r}",
            f"state = {{{f'{ours!r} + ' if ours else ''}k.removeprefix({theirs!r}): v for k, v in state.items()}}",
        ),
        "nested": (f"the checkpoint has them under {theirs!r}", f"state = state[{theirs!r}]"),
        "foreign": (f"the checkpoint has other names, such as {theirs!r}", "load_state_dict(state, strict=True)"),
        "empty": ("it was given no new tensor", "assert state.keys() & model.state_dict().keys()"),
    }[misfit.kind]
    message = f"load_state_dict skipped {counted(misfit.layers, 'layer')} of {whose}: {why}"
    severity: Severity = "warn" if misfit.kind == "empty" or misfit.has_others else "fail"
    return Hit(severity, tuple(filter(None, [misfit.module])), message, misfit.layers, fix=fix, kind=misfit.kind)
