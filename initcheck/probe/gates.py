"""Zeros that training opens at once, and a look at the model with them open.

A zero last norm, a zero head, LoRA's B and a tiny LayerScale all hide what lies behind them. Each
gets a gradient itself, so a first optimizer step moves it. What is still cut off after that is dead.
"""

import math
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch

from initcheck.probe.anatomy import Anatomy
from initcheck.probe.moments import stays_on_device
from initcheck.record import Parameter, Pass, by_call
from initcheck.schemes.draws import write

_NEAR_ZERO = 1e-2
_OPEN = 0.1  # of a layer's natural size: enough to measure through, and too little to upset the rest
_MOST_NESTED = 4
_OFTEN_ADDED = ("other", "embedding")


@contextmanager
def gates_opened(
    anatomy: Anatomy, parameters: Mapping[str, Parameter], start: Pass, look: Callable[[], Pass]
) -> Iterator[tuple[Pass, tuple[str, ...]]]:
    closed = [p for p in parameters.values() if _is_closed(p, start)]
    opened: list[Parameter] = []
    # Writes go through `.data`, so that a graph which the caller still holds stays valid.
    seen = start
    try:
        for _ in range(_MOST_NESTED):
            ready = [p for p in closed if 0 < seen.grad_norms.get(p.name, 0) < math.inf and _may_block(p, seen)]
            if not ready:
                break
            for gate in ready:
                opened.append(gate)
                closed.remove(gate)
                values = anatomy.parameters[gate.name].data
                write(values, _nudged(gate).to(values.device, non_blocking=stays_on_device(values)))
            seen = look()
        yield _on_route_of(start, seen), tuple(gate.name for gate in opened)
    finally:
        for gate in opened:  # each was one constant, so no copy is needed
            anatomy.parameters[gate.name].data.fill_(gate.mean)


def _on_route_of(start: Pass, opened: Pass) -> Pass:
    """Open gates may send the data another way, as to other experts. Each layer of the start keeps its place."""
    if opened is start:
        return start
    again = by_call(opened.layers)
    layers = [again.get(call, layer)._replace(parents=layer.parents) for call, layer in by_call(start.layers).items()]
    return start._replace(layers=tuple(layers), grad_norms=opened.grad_norms, in_step=opened.in_step)


def _is_closed(parameter: Parameter, start: Pass) -> bool:
    job, position = parameter.use.job, parameter.use.layer
    if not (parameter.trainable and parameter.constant):
        return False
    if job == "gain" and abs(parameter.mean) <= _NEAR_ZERO and position is not None:
        # A gain stored as an offset from 1 is zero too, but lets the signal through.
        layer = start.layers[position]
        given = 1.0 if layer.role == "norm" else max((start.layers[p].std for p in layer.parents), default=1.0)
        return not layer.signal > 2 * _NEAR_ZERO * given
    return parameter.mean == 0 and job in ("matrix", "hidden", *_OFTEN_ADDED)


def _may_block(gate: Parameter, seen: Pass) -> bool:
    """A zero class token or position table hides nothing, and is not worth a pass."""
    return gate.use.job not in _OFTEN_ADDED or 0 in seen.grad_norms.values()


def _nudged(gate: Parameter) -> torch.Tensor:
    generator = torch.Generator().manual_seed(zlib.crc32(gate.name.encode()))
    signs = torch.randint(2, gate.shape, generator=generator, dtype=torch.float32, device="cpu") * 2 - 1
    fan_in = gate.size // gate.shape[0] if gate.use.job == "hidden" else gate.use.fan_in
    return signs * _OPEN / math.sqrt(fan_in or 1)
