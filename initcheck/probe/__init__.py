"""The only code that runs a model. `probe` turns a model and a task into a `Record`."""

import math
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import torch
from torch import nn

from initcheck.errors import InitcheckError, describe
from initcheck.preprocessing import expected_draws
from initcheck.probe import adapters, filler, inspection, sharded
from initcheck.probe.anatomy import Anatomy
from initcheck.probe.gates import gates_opened
from initcheck.probe.guard import weights_kept
from initcheck.probe.leak import confirm_leak
from initcheck.probe.pretrained import are_drawn_again, is_marked_loaded, look_drawn_again
from initcheck.probe.state import preserved, seeded
from initcheck.probe.sweep import Sweep, sweep
from initcheck.probe.task import Task
from initcheck.probe.weights import describe_parameters
from initcheck.record import Build, Loss, Pass, Record


def probe(model: nn.Module, task: Task, build: Build) -> Record:
    anatomy = materialized(model, task)
    blank = filler.shares({name: anatomy.buffers[name] for name in build.unfilled})
    build = replace(build, unfilled=tuple(blank), broken_ties=build.broken_ties or inspection.broken_ties(anatomy))
    may_index = any(not anatomy.buffers[name].is_floating_point() for name in blank)
    left: dict[str, float] = {}

    def note_unwritten() -> None:
        buffers = {name: buffer for name, buffer in anatomy.model.named_buffers() if name in blank} if blank else {}
        left.update(dict.fromkeys(buffers, 0.0) | filler.shares(buffers))

    try:
        with filler.IndexGuard() if may_index and not anatomy.is_local_cpu else nullcontext():
            first = sweep(anatomy, task, note_unwritten)
    except InitcheckError:
        if not may_index:
            raise
        # Raw memory used as indices or as a mask crashes the pass: that is the finding.
        first = Sweep(Pass((), (), (), {}, False), Loss("none"), {}, dict.fromkeys(build.unfilled, 0), (), [])
        left = dict.fromkeys(build.unfilled, 1.0)
    if redrawn := expected_draws(first.seen, task.guessed):
        return replace(probe(model, task.redrawn(redrawn), build), redrawn=redrawn)
    marked = frozenset(name for name, tensor in anatomy.parameters.items() if is_marked_loaded(tensor))
    loaded = (build.loaded | marked) - build.overwritten
    methods = adapters.start_methods(anatomy)
    parameters = describe_parameters(anatomy, first.uses, first.seen.grad_norms, loaded)
    overwritten = build.overwritten
    if not build.watched:
        claimed = [p for p in parameters.values() if p.name in marked]
        certain = are_drawn_again(claimed, {name for name in marked if anatomy.parameters[name]._version})
        parameters |= {name: parameters[name]._replace(pretrained=False) for name in certain}
        overwritten = certain or look_drawn_again(claimed)
    parameters = adapters.with_origins(anatomy, parameters, first.seen, loaded, methods)
    unfilled = {name: True for name, p in parameters.items() if math.isnan(p.mean)} | _unfilled(first, blank, left)
    look = partial(_look, anatomy, task)
    with gates_opened(anatomy, parameters, first.seen, look) as (opened, gates):
        leak = confirm_leak(anatomy, task, first.suspects) if first.suspects and not unfilled else None
    record = Record(
        first.seen,
        opened,
        parameters,
        first.loss,
        task.batch,
        task.real,
        task.seed,
        str(anatomy.device),
        build,
        varied_batch=task.varied,
        gates=gates,
        unfilled=unfilled,
        overwritten=overwritten,
        unregistered=first.unregistered,
        repeated={name: tuple(others) for name, others in anatomy.repeated.items()},
        bad_statistics=inspection.bad_statistics(anatomy),
        balanced_adapters=frozenset(methods),
        leak=leak,
    )
    if anatomy.distributed:  # one record for all, so that every rank reaches the same verdict
        return sharded.from_all(anatomy, replace(record, ranks=sharded.compare_ranks(anatomy, parameters)))[0]
    return record


def materialized(model: nn.Module, task: Task) -> Anatomy:
    """Lazy modules get their shapes from one pass in eval mode, which moves no statistics."""
    anatomy = Anatomy(model)
    shaped = [module for module in anatomy.modules.values() if not inspection.is_lazy(module)]
    if len(shaped) == len(anatomy.modules):
        return anatomy
    modes = {module: module.training for module in anatomy.modules.values()}
    try:
        with (
            preserved(shaped, train=False),
            seeded(task.seed, *anatomy.devices),
            weights_kept(anatomy),
            torch.no_grad(),
        ):
            task.copied_to(anatomy.device).forward(anatomy.model.eval())
    except Exception as error:
        raise InitcheckError(f"the forward pass failed: {describe(error)}") from error
    finally:
        for module, training in modes.items():
            module.training = training
    anatomy = Anatomy(model)
    anatomy.parameters = {n: p for n, p in anatomy.parameters.items() if not nn.parameter.is_lazy(p)}
    anatomy.buffers = {n: b for n, b in anatomy.buffers.items() if not nn.parameter.is_lazy(b)}
    return anatomy


def _look(anatomy: Anatomy, task: Task) -> Pass:
    if (seen := sweep(anatomy, task).seen).cut_short:
        raise InitcheckError(f"with its zero weights nudged, as a first step would, {seen.cut_short}")
    return seen


def _unfilled(first: Sweep, before: dict[str, float], left: dict[str, float]) -> dict[str, bool]:
    """Unwritten buffers, and whether the pass read them. Scratch space, written first, is left out."""
    layers = first.seen.layers
    first_broken = next((position for position, layer in enumerate(layers) if not layer.finite), None)
    found = {}
    for name, share in left.items():
        read_at = first.buffers_read.get(name)
        if read_at is not None and first_broken is not None and read_at <= first_broken <= read_at + 1:
            found[name] = True
        elif share >= before[name]:
            found[name] = read_at is not None
    return found
