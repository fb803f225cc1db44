"""From a list of layers to a model. Sizes are inferred on an empty batch, before any memory is filled."""

import inspect
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from initcheck.errors import InitcheckError, describe, nearest
from initcheck.probe import ops
from initcheck.schemes.names import spelling
from initcheck.spec import blocks
from initcheck.spec.load import Source

MAX_LAYERS = 50_000
Path = tuple[str | int, ...]
_NOT_LAYERS = ("Module", "Sequential", "Container", "DataParallel", "Parameter", "RNNBase", "RNNCellBase")
_NEED_MODULES = ("Transformer", "TransformerEncoder", "TransformerDecoder", "TransformerDecoderLayer")
_LAST_AXIS = ("in_features", "normalized_shape", "input_size", "d_model", "embed_dim")
_FIRST_AXIS = ("in_channels", "num_features", "num_channels", "positions")
_MAX_RECURRENT_LAYERS = 1000


class Flow(NamedTuple):
    """The tensor between two layers."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    tokens: int | None = None


class Planned(NamedTuple):
    make: Callable[..., nn.Module]
    line: int | None
    parts: tuple[list[Planned], ...] = ()  # a residual block's branch and shortcut


class Planner:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.count = self.parameters = self.activations = 0
        self._known: dict[tuple[str, Flow], tuple[Callable[[], nn.Module], Flow, int]] = {}
        self._lines: dict[Path, int | None] = {}

    def plan(self, items: Any, flow: Flow, path: Path, prefix: str = "") -> tuple[list[Planned], Flow]:
        planned: list[Planned] = []
        return planned, self._extend(planned, items, flow, path, prefix)

    def _extend(self, planned: list[Planned], items: Any, flow: Flow, path: Path, prefix: str) -> Flow:
        if not isinstance(items, list) or not items:
            raise self._error(path, f"{path[-1]} should be a list of one or more layers")
        for index, item in enumerate(items):
            here, name = (*path, index), f"{prefix}{len(planned)}"
            if isinstance(item, dict) and "repeat" in item:
                self._only(item, ("repeat", "layers"), here)
                if type(item["repeat"]) is not int or item["repeat"] < 0:
                    raise self._error(here, f"repeat should be a whole number, but is {item['repeat']!r}")
                self._count(0, here, ahead=item["repeat"])
                for _ in range(item["repeat"]):
                    before = self.count
                    flow = self._extend(planned, item.get("layers"), flow, (*here, "layers"), prefix)
                    if self.count == before:
                        break
                continue
            self._count(1, here)
            block = isinstance(item, dict) and "residual" in item
            layer, flow = (self._residual if block else self._layer)(item, flow, here, name)
            planned.append(layer)
        return flow

    def _residual(self, item: dict, flow: Flow, path: Path, name: str) -> tuple[Planned, Flow]:
        self._only(item, ("residual", "shortcut"), path)
        branch, result = self.plan(item["residual"], flow, (*path, "residual"), f"{name}.branch.")
        parts: tuple[list[Planned], ...] = (branch,)
        if "shortcut" in item:
            shortcut, flow = self.plan(item["shortcut"], flow, (*path, "shortcut"), f"{name}.shortcut.")
            parts += (shortcut,)
        if result.shape != flow.shape:
            problem = f"layer {name} (residual) cannot add its branch's {list(result.shape)} to {list(flow.shape)}"
            raise self._error(path, f"{problem}. Change the branch, or give the block a `shortcut`.")
        return Planned(blocks.Residual, self._line(path), parts), result

    def _layer(self, item: Any, flow: Flow, path: Path, name: str) -> tuple[Planned, Flow]:
        key = (repr(item), flow)
        if key not in self._known:
            try:
                self._known[key] = _infer(item, flow, name)
            except InitcheckError as error:
                raise self._error(path, str(error)) from error
        make, result, parameters = self._known[key]
        self.parameters += parameters
        self.activations += math.prod(result.shape)
        return Planned(make, self._line(path)), result

    def _count(self, added: int, path: Path, ahead: int = 0) -> None:
        self.count += added
        if self.count + ahead > MAX_LAYERS:
            raise self._error(path, f"the model has more than {MAX_LAYERS:,} layers")

    def _only(self, item: dict, keys: tuple[str, ...], path: Path) -> None:
        for key in item.keys() - set(keys):
            raise self._error((*path, key), f"unknown key {key!r} beside {keys[0]}.{nearest(str(key), keys)}")

    def _line(self, path: Path) -> int | None:
        if path not in self._lines:
            self._lines[path] = self.source.line(*path)
        return self._lines[path]

    def _error(self, path: Path, message: str) -> InitcheckError:
        line = self._line(path)
        return InitcheckError(f"line {line}: {message}" if line else message)


def assemble(planned: list[Planned], made: Callable[[nn.Module, int | None], None]) -> nn.Module:
    """`made` sees each layer, with its line, as soon as it exists."""
    stack = blocks.Stack()
    for make, line, parts in planned:
        stack.append(layer := make(*(assemble(part, made) for part in parts)))
        made(layer, line)
    return stack


def _infer(item: Any, flow: Flow, name: str) -> tuple[Callable[[], nn.Module], Flow, int]:
    if isinstance(item, dict) and len(item) != 1:
        hint = nearest(str(next(iter(item), "")), ["repeat", "residual"]).partition(" Known")[0]
        raise InitcheckError(
            f"a layer is one name with its arguments indented under it, but this has {list(item)}.{hint}"
        )
    given_name, given = next(iter(item.items())) if isinstance(item, dict) else (item, None)
    kinds = _kinds()
    kind = kinds.get(spelling(str(given_name).removeprefix("torch.").removeprefix("nn.").removesuffix("()")))
    if kind is None:
        known = [*(kind.__name__ for kind in kinds.values()), "repeat", "residual"]
        raise InitcheckError(f"unknown layer {given_name!r}.{nearest(str(given_name), known)}")
    label = f"layer {name} ({kind.__name__})"
    arguments = _arguments(kind, given, flow, label)
    make = partial(kind, **arguments)
    try:
        with _Unfilled():
            layer = make().eval()
    except Exception as error:
        raise InitcheckError(f"{label}: {describe(error)}") from error
    try:
        shape, dtype = _output_of(layer, flow)
    except Exception as error:
        raise InitcheckError(f"{label} cannot take an input of shape {list(flow.shape)}: {describe(error)}") from error
    size = sum(tensor.numel() for tensor in layer.state_dict().values())
    return make, Flow(shape, dtype, flow.tokens), size


class _Unfilled(TorchFunctionMode):
    """Skips initialization, so that a layer's memory is reserved and never touched."""

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if ops.identify(func)[1]:
            return args[0] if args else (kwargs or {})["tensor"]
        return func(*args, **(kwargs or {}))


def _output_of(layer: nn.Module, flow: Flow) -> tuple[tuple[int, ...], torch.dtype]:
    """The meta device serves every layer and words errors with real shapes, but takes a second to load."""
    with suppress(Exception):
        result = blocks.through(layer, torch.empty(0, *flow.shape[1:], dtype=flow.dtype))
        if len(result) == 0 and getattr(layer, "start_dim", 1) != 0:
            return (flow.shape[0], *result.shape[1:]), result.dtype
    result = blocks.through(layer.to("meta"), torch.empty(flow.shape, dtype=flow.dtype, device="meta"))
    return tuple(result.shape), result.dtype


def _arguments(kind: type[nn.Module], given: Any, flow: Flow, label: str) -> dict[str, Any]:
    accepted = _signature(kind)
    inferred: dict[str, Any] = dict.fromkeys(_LAST_AXIS, flow.shape[-1]) | {"num_embeddings": flow.tokens}
    inferred |= dict.fromkeys(_FIRST_AXIS, flow.shape[min(1, len(flow.shape) - 1)])
    required = [name for name, default in accepted.items() if default is inspect.Parameter.empty]
    if not isinstance(given, dict):
        values = given if isinstance(given, list) else [] if given is None else [given]
        if len(required) == 1 and len(values) > 1 and required[0] in ("output_size", "normalized_shape", "padding"):
            values = [values]
        # With all of PyTorch's required arguments a list is in PyTorch's order; with fewer, sizes are left out.
        names = [name for name in accepted if len(values) >= len(required) or name not in inferred]
        if len(values) > len(names):
            raise InitcheckError(f"{label} takes at most {len(names)} values, but has {values}")
        given = dict(zip(names, values, strict=False))
    for key, value in given.items():
        if key not in accepted:
            raise InitcheckError(f"{label} has no argument {key!r}.{nearest(str(key), accepted)}")
        if isinstance(accepted[key], bool) and value not in (True, False):
            raise InitcheckError(f"{label}: {key} should be true or false, but is {value!r}")
        if key in (*_LAST_AXIS, *_FIRST_AXIS) and isinstance(value, int) and value != inferred[key]:
            shape = list(flow.shape)
            wanted = [*shape[:-1], value] if key in _LAST_AXIS else [shape[0], value, *shape[2:]]
            raise InitcheckError(f"{label} has {key}={value}, so it needs shape {wanted}, but gets {shape}")
        if key == "num_layers" and isinstance(value, int) and value > _MAX_RECURRENT_LAYERS:
            raise InitcheckError(f"{label} has more than {_MAX_RECURRENT_LAYERS:,} layers")
    given = {k: int(v) if k in required and isinstance(v, float) and v.is_integer() else v for k, v in given.items()}
    arguments = {name: inferred[name] for name in required if inferred.get(name)}
    arguments |= ({"batch_first": True} if "batch_first" in accepted else {}) | given
    if missing := [name for name in required if name not in arguments]:
        raise InitcheckError(f"{label} needs {' and '.join(missing)}")
    return {name: tuple(value) if isinstance(value, list) else value for name, value in arguments.items()}


def _signature(kind: type[nn.Module]) -> Mapping[str, Any]:
    """Each argument's default."""
    recurrent = issubclass(kind, nn.RNNBase)
    arguments = inspect.signature(nn.RNNBase if recurrent else kind).parameters.values()
    hidden = ("device", "dtype", "args", "kwargs", *(["mode"] if recurrent else []))
    defaults = {a.name: a.default for a in arguments if a.name not in hidden and not a.name.startswith("_")}
    return defaults | ({"nonlinearity": "tanh"} if kind is nn.RNN else {})


@cache
def _kinds() -> dict[str, type[nn.Module]]:
    kinds = {
        spelling(name): kind
        for name, kind in vars(nn).items()
        if isinstance(kind, type)
        and issubclass(kind, nn.Module)
        and name not in (*_NOT_LAYERS, *_NEED_MODULES)
        and not name.endswith(("Loss", "List", "Dict"))
    }
    kinds = {name: kinds[name.removeprefix("lazy")] for name in kinds}
    own = (blocks.LastStep, blocks.MeanPool, blocks.Transpose, blocks.PositionalEmbedding)
    return kinds | {spelling(kind.__name__): kind for kind in own}
