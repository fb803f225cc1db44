from collections.abc import Iterator
from functools import partial

from initcheck.record import Parameter, called
from initcheck.rules import remedy
from initcheck.rules.base import SYMPTOMS, Hit, number, rule
from initcheck.settings import Thresholds
from initcheck.structure import Structure


@rule(explains={*SYMPTOMS, "weight-scale", "weight-mean", "scheme-mismatch"})
def symmetry(model: Structure, limits: Thresholds) -> Iterator[Hit]:
    """Units of a layer start with the same weights.

    ## What it checks
    The share of units that repeat another, in embeddings and in matrices that mix features (`symmetry`, 25%). It fails
    when the layer after them is uniform too, so that the copies also get the same gradient, or when
    nothing bypasses a layer whose units are all the same. It warns of learned queries or tokens that all start
    equal and all get the same gradient.

    ## Why it matters
    Equal units with equal gradients stay equal, so the layer acts as one unit for ever.

    ## How to fix it
    Draw weights at random. Biases may be constant.

    ## When it is fine
    A zero head, a zero end of a residual branch or of a flow's coupling, and LoRA's B get different gradients and
    open at once. So do the zero queries of a fused projection, and gains that are looked up, as by a conditional norm.
    Off the main path, some copies in a parameter that is reworked before use are taken as meant, like the pairs of
    reflections that start as an identity.
    """
    cloned = [p for p in (*model.fresh_tables, *model.fresh_matrices) if p.clones >= limits.symmetry and p.trainable]
    uniform = {model.place(p) for p in cloned if p.clones > 0.9}
    for matrix in cloned:
        position = model.place(matrix)
        stuck = _next_mixer(model, position) in uniform or (matrix.constant and _makes_scores(model, matrix))
        opens = matrix.name in model.record.gates and position not in model.on_main
        is_table = matrix.use.job == "embedding"
        harmless = not _is_a_dead_table(model, matrix) if is_table else remedy.ends_branch(model, matrix)
        zero_gate = matrix.rms == 0 and (opens or harmless)
        if (position in model.heads or zero_gate or (is_table and _gives_gains(model, position))) and not stuck:
            continue
        if not (matrix.use.direct or is_table or stuck or position in uniform or position in model.on_main):
            continue
        if _has_one_zero_third(matrix) and _makes_scores(model, matrix):
            continue
        name = called(matrix.name.removesuffix(".weight"))
        if is_table:
            message = f"{matrix.clones:.0%} of the rows of {matrix.name} repeat another, so those ids look alike"
        elif matrix.constant:
            message = f"every weight of {name} is {number(matrix.mean)}, so all its units compute the same"
        else:
            message = f"{matrix.clones:.0%} of the units of {name} are copies of another"
        fails = stuck or (matrix.clones > 0.9 and position in model.on_main and not is_table)
        fix = partial(remedy.redraw, model, matrix, like_peers=True)
        yield Hit("fail" if fails else "warn", (matrix.name,), message, matrix.clones, limits.symmetry, fix, position)
    yield from _equal_tokens(model)


def _gives_gains(model: Structure, position: int) -> bool:
    products = (
        model.layers[p] for p in model.children[position] if p != model.end and model.layers[p].role == "product"
    )
    return any(model.layers[parent].role != "embedding" for product in products for parent in product.parents)


def _is_a_dead_table(model: Structure, table: Parameter) -> bool:
    """It gets no gradient, and unlike a table of positions it is added to nothing."""
    readers = [model.layers[child] for child in model.children[model.place(table)] if child != model.end]
    return model.seen.grad_norms.get(table.name) == 0 and not any(
        layer.role == "sum" and layer.rms for layer in readers
    )


def _equal_tokens(model: Structure) -> Iterator[Hit]:
    """Opening a table draws its rows apart, and a gate that is still closed may make their gradients alike."""
    record = model.record
    seen = record.start if record.start.in_step.issuperset(record.gates) else record.opened
    tables = [model.parameters[name] for name in sorted(seen.in_step) if model.parameters[name].constant]
    for table in tables:
        message = f"the rows of {table.name} are equal and get the same gradient, so they stay equal"
        fix = f"nn.init.normal_({remedy.tensor(table.name)}, std=0.02)"
        yield Hit("warn", (table.name,), message, 1.0, fix=fix, at=model.place(table), kind="tokens", mild=True)


def _has_one_zero_third(matrix: Parameter) -> bool:
    """The share of zeros comes from a sample."""
    return matrix.clones <= 1 / 3 and abs(matrix.zeros - matrix.clones) < 0.06


def _makes_scores(model: Structure, matrix: Parameter) -> bool:
    """It is a fused projection to queries and keys, each of which gets its gradient through the other."""
    position = model.place(matrix)
    if model.layers[position].role == "attention":
        return matrix.shape[0] == 3 * matrix.use.fan_out
    readers = [model.layers[child] for child in model.children[position] if child != model.end]
    return any(layer.role == "attention" and layer.parents == (position,) for layer in readers)


def _next_mixer(model: Structure, position: int) -> int | None:
    """The layer that reads these units, unless something that tells them apart joins first."""
    for later in model.following(position):
        if len(model.layers[later].parents) > 1:
            break
        if model.layers[later].role == "weight":
            return later
    return None
