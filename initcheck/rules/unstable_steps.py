import math
from collections.abc import Iterator

from initcheck.rules.base import Hit, number, rule
from initcheck.settings import Thresholds
from initcheck.structure import Structure

# Sizes from which growth is counted, since a tensor that starts near zero has to grow.
_LEAST_MATRIX_RMS = 0.02
_LEAST_VECTOR_RMS = 0.25
_DEAD_STEPS = 3


@rule(anywhere=True, needs=lambda model: model.record.steps)
def unstable_steps(model: Structure, limits: Thresholds) -> Iterator[Hit]:
    """The first optimizer steps go wrong.

    ## What it checks
    With `--steps`: NaN or Inf; a parameter whose norm grows 10x (`parameter_growth`), counted from an RMS
    of at least 0.02 for matrices and 0.25 for vectors; a gradient that falls to zero for the last 3 steps.

    ## Why it matters
    The run would diverge, or part of the model would stop learning.

    ## How to fix it
    Mend the other findings first. If there are none, lower the learning rate or add a warm-up.
    """
    steps, fix = model.record.steps, "optimizer: {lr: ...}  # a tenth of the rate, or a warm-up"
    last = steps[-1]
    broken = [
        name for name, norm in (*last.grad_norms.items(), *last.parameter_norms.items()) if not math.isfinite(norm)
    ]
    if broken or not math.isfinite(last.loss):
        what = "loss" if not math.isfinite(last.loss) else "gradient or update"
        yield Hit(
            "fail", tuple(broken), f"the {what} is NaN or Inf at step {len(steps)}", len(steps), fix=fix, kind="nan"
        )
    for name, parameter in model.parameters.items():
        if name not in last.parameter_norms:
            continue
        least = _LEAST_MATRIX_RMS if len(parameter.shape) > 1 else _LEAST_VECTOR_RMS
        norms = [step.parameter_norms[name] for step in steps if math.isfinite(step.parameter_norms[name])]
        growth = max(norms, default=0) / (max(parameter.rms, least) * math.sqrt(parameter.size))
        if growth > limits.parameter_growth:
            message = f"the norm of {name} grows {number(growth)}x in {len(steps)} steps"
            yield Hit("fail", (name,), message, growth, limits.parameter_growth, fix, kind="growth")
        gradients = [step.grad_norms.get(name) for step in steps]
        died = len(steps) > _DEAD_STEPS and gradients[-_DEAD_STEPS:] == [0] * _DEAD_STEPS and any(gradients)
        if died and parameter.use.job in ("matrix", "recurrent") and last.loss > 1e-3 * steps[0].loss:
            step = max(number for number, gradient in enumerate(gradients, 1) if gradient) + 1
            yield Hit(
                "fail", (name,), f"the gradient of {name} dies at step {step} and stays zero", 0, 0, fix, kind="dead"
            )
