"""The graph of layers as it grows during a pass, and its measurements."""

import math
import weakref
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from initcheck.probe import moments, ops, samples
from initcheck.probe.meter import Meter, Reading
from initcheck.record import Layer, Role, Traits

Mark = Literal["scores", "exponentials", "probabilities", "root", "masked"]
WITHIN_ATTENTION = ("scores", "exponentials", "probabilities")
_CHANNELS_FIRST = ops.CONVOLUTIONS | {"batch_norm", "batch_norm_elemt", "group_norm", "instance_norm"}
_CHANNELS_LAST = ops.LOOKUPS | ops.RECURRENT | ops.MATMULS | {"linear"}


class Tag(NamedTuple):
    """Where a tensor's values come from."""

    parents: tuple[int, ...] = ()  # the nearest layers upstream
    from_input: bool = False
    exact: bool = False  # it holds the values of its one parent, at most rearranged
    parameters: tuple[str, ...] = ()  # set when it is computed from these alone
    bent: bool = False
    mark: Mark | None = None


UNKNOWN = Tag()


def merged(tags: list[Tag]) -> Tag:
    parents: tuple[int, ...] = ()
    parameters: tuple[str, ...] = ()
    from_input = data_bent = any_bent = False
    mark = None
    for own_parents, own_input, _, own_parameters, bent, own_mark in tags:
        parameters += own_parameters
        if own_parents:
            parents = tuple(sorted({*parents, *own_parents})) if parents else own_parents
            data_bent |= bent
        from_input |= own_input
        any_bent |= bent
        mark = mark or own_mark
    parameters = parameters and tuple(dict.fromkeys(parameters))
    return Tag(parents, from_input, False, parameters, data_bent if parents else any_bent, mark)


@dataclass(slots=True)
class Node:
    name: str
    module: str
    kind: str
    role: Role
    source: Tag
    parameters: tuple[str, ...]
    shape: tuple[int, ...]
    units: int
    dtype: torch.dtype
    reading: Reading
    traits: Traits
    learned: bool  # it has weights, or a layer upstream has
    # Traits that are still on the device, by field name.
    pending: dict[str, Tensor] = field(default_factory=dict)


class Graph:
    def __init__(self, meter: Meter, silenced: frozenset[tuple[str, ...]]) -> None:
        self.batch, self.meter, self._silenced = meter.batch, meter, silenced
        self.nodes: list[Node] = []
        self.hooks: list[torch.utils.hooks.RemovableHandle] = []
        self.focus: tuple[Tensor, int] | None = None  # of the latest softmax over attention scores
        self._tags: dict[int, tuple[weakref.ref, Tag]] = {}

    def tag_of(self, tensor: Tensor) -> Tag | None:
        entry = self._tags.get(id(tensor))
        return entry[1] if entry is not None and entry[0]() is tensor else None

    def tag(self, tensor: Tensor, tag: Tag) -> None:
        self._tags[id(tensor)] = (weakref.ref(tensor), tag)

    def add(
        self,
        tensor: Tensor,
        source: Tag,
        *,
        module: str,
        op: str,
        role: Role,
        parameters: tuple[str, ...] = (),
        traits: Traits = Traits(),  # noqa: B008 (immutable)
    ) -> Node:
        """Measures `tensor` before a later op can overwrite it, and makes it a layer."""
        # A view of a leaf may be a weight's own memory.
        if parameters in self._silenced and not (tensor if tensor._base is None else tensor._base).is_leaf:
            tensor.data.zero_()
        values = moments.real(tensor)
        axis = self._unit_axis(values.shape, op, source)
        name = op if role == "input" else f"{module}.{op}()".lstrip(".")
        if role == "aside" and source.exact:
            reading = self.nodes[source.parents[0]].reading
        else:
            reading = self.meter.read(name, tensor, values, axis)
            self.await_gradient(tensor, reading)
        units = values.shape[axis] if values.ndim > 1 else 1
        shape = tuple(tensor.shape)
        learned = tensor.requires_grad or bool(parameters) or not self.is_raw(source.parents)
        node = Node(name, module, op, role, source, parameters, shape, units, tensor.dtype, reading, traits, learned)
        if tensor.dtype == torch.float16:
            node.pending["peak"] = torch.linalg.vector_norm(values, math.inf)
        if role != "aside":
            self.tag(tensor, Tag((len(self.nodes),), source.from_input, True))
        self.nodes.append(node)
        return node

    def is_raw(self, layers: tuple[int, ...]) -> bool:
        """No weight has had a part in these layers."""
        return not any(self.nodes[layer].learned for layer in layers)

    def await_gradient(self, tensor: Tensor, reading: Reading) -> None:
        if tensor.requires_grad:
            reading.awaits_gradient = True
            hook = self._gradient_holder(tensor).register_hook(partial(self.meter.read_gradient, reading))
            if tensor.is_leaf:  # any other hook goes with the graph
                self.hooks.append(hook)

    def freeze(self) -> tuple[Layer, ...]:
        self.meter.collect()
        nodes, readings = self.nodes, [node.reading for node in self.nodes]
        bounds = [ops.SATURATION.get(node.traits.activation or "", samples.UNBOUNDED) for node in nodes]
        profiles = samples.profiles([reading.grid for reading in readings], bounds)
        figures = moments.fetch([reading.mean_and_std for reading in readings])
        grad_norms = iter(moments.fetch([r.grad_norm for r in readings if r.grad_norm is not None]))
        grad_values = iter(samples.arrays([r.grad_values for r in readings if r.grad_values is not None]))
        arrived = iter(samples.arrays([value for node in nodes for value in node.pending.values()]))
        layers: list[Layer] = []
        for node, (mean, std), profile in zip(nodes, figures, profiles, strict=True):
            traits = node.traits
            if node.pending:
                traits = traits._replace(**{name: next(arrived).item() for name in node.pending})
            parents = node.source.parents
            signal = _signal(profile.spread, math.hypot(mean, std), traits.rate, [layers[p] for p in parents])
            reached = node.reading.grad_norm is not None
            layers.append(
                Layer(
                    node.name,
                    node.module,
                    node.kind,
                    node.role,
                    parents,
                    node.parameters,
                    node.shape,
                    node.units,
                    str(node.dtype)[len("torch.") :],
                    node.source.from_input,
                    node.source.bent,
                    mean,
                    std,
                    signal,
                    next(grad_norms)[0] if reached else None,
                    next(grad_values) if reached else None,
                    profile,
                    traits,
                )
            )
        return tuple(layers)

    def _gradient_holder(self, tensor: Tensor) -> Tensor:
        """A view's hook is lost if the view is overwritten, so a private base stands in for it."""
        base = tensor._base
        if base is None or base.is_leaf or base.numel() != tensor.numel():
            return tensor
        tag = self.tag_of(base)
        return base if tag is None or not tag.exact else tensor

    def _unit_axis(self, shape: torch.Size, op: str, source: Tag) -> int:
        last = len(shape) - 1
        if last < 2 or op in _CHANNELS_LAST:
            return last
        if op in _CHANNELS_FIRST:
            return 1
        units = self.nodes[source.parents[-1]].units if source.parents else None
        preferred = (1, last) if last > 2 else (last, 1)
        return next((axis for axis in preferred if shape[axis] == units), preferred[0])


def _signal(spread: float, rms: float, dropout: float, parents: list[Layer]) -> float:
    """The spread across samples, less dropout's noise, which later layers pass on like a signal."""
    total = math.hypot(*[parent.profile.spread for parent in parents if parent.from_input])
    signal = math.hypot(*[parent.signal for parent in parents if parent.from_input])
    if dropout and len(parents) == 1 and parents[0].rms > 0:
        return min(spread, signal / parents[0].rms * rms * math.sqrt(1 - dropout))
    return spread * signal / total if 0 < total < math.inf else spread
