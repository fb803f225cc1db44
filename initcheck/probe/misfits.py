"""Calls of `load_state_dict` that left a module as it was, which `strict=False` keeps quiet about."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import wraps
from itertools import takewhile
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

from torch import Tensor, UntypedStorage, nn

from initcheck.probe.anatomy import Anatomy
from initcheck.probe.tensors import address
from initcheck.record import Misfit

type _Way = tuple[Misfit, list[str]]  # to make a checkpoint fit, and the parameters that it would fill
_MOST_ALIKE = 4  # an ending that more parameters share, as blocks do, tells nothing


class _Attempt(NamedTuple):
    misfit: Misfit
    number: int  # of the call
    spare: list[tuple[set[int], int]]  # of each tensor left over: the offsets copied from its storage, and its own
    layers: WeakSet[nn.Module]  # that it should have filled; the module that it was called on may be gone


class Misfits:
    def __init__(self) -> None:
        self._calls = 0
        self._attempts: list[_Attempt] = []
        self._filled: WeakKeyDictionary[nn.Module, int] = WeakKeyDictionary()  # a layer: the last call that did
        self._copied: WeakKeyDictionary[UntypedStorage, set[int]] = WeakKeyDictionary()
        self._edited = False  # something was written since the last `state_dict()`

    @contextmanager
    def watching(self) -> Iterator[None]:
        """PyTorch's hooks on loading go on one module, which would have to exist already."""
        own_load = nn.Module.load_state_dict

        @wraps(own_load)
        def load(module: nn.Module, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
            idle = not self._edited and _are_its_own(state_dict, module)
            result = own_load(module, state_dict, *args, **kwargs)
            spare = {key: state_dict[key] for key in result.unexpected_keys if key in state_dict}
            missing = state_dict.keys() if idle else set(result.missing_keys)
            self._note(module, missing, spare, any_used=not idle and len(spare) < len(state_dict))
            return result

        nn.Module.load_state_dict = load  # type: ignore[assignment]
        try:
            yield
        finally:
            if nn.Module.load_state_dict is load:  # or a library that the build imported has wrapped it in turn
                nn.Module.load_state_dict = own_load  # type: ignore[method-assign]

    def follow(self, op: str, writes: bool, args: tuple) -> None:
        if op == "detach" and args and isinstance(args[0], nn.Parameter):
            self._edited = False
        elif writes and op != "set":  # which is how `torch.load` makes its tensors
            self._edited = True
            for copied, offset in self._places(args[1:2] if op == "copy" else ()):
                copied.add(offset)

    def found(self, anatomy: Anatomy, loaded: frozenset[str]) -> Iterator[Misfit]:
        holders = {*map(anatomy.owner, loaded), *self._filled} if self._attempts else set()
        for misfit, number, spare, layers in self._attempts:
            names = [name for layer in layers if (name := anatomy.first_name.get(id(layer))) is not None]
            # Loaders try one prefix after another, offer a file to each part in turn, or go on to copy by hand.
            mended = sum(self._filled.get(layer, 0) > number for layer in layers) >= len(layers) / 2
            if not names or mended or sum(offset in copied for copied, offset in spare) > len(spare) / 2:
                continue
            has_others = not holders.isdisjoint(layers)
            if misfit.kind in ("renamed", "nested") or not (holders if misfit.kind == "empty" else has_others):
                alike = takewhile(lambda at: len(set(at)) == 1, zip(*(n.split(".") for n in names), strict=False))
                module = ".".join(parts[0] for parts in alike)
                yield misfit._replace(module=module, layers=len(names), has_others=has_others)

    def _note(self, module: nn.Module, missing: Container[str], spare: Mapping[str, Any], *, any_used: bool) -> None:
        self._calls += 1
        parameters = {name: p for name, p in module.named_parameters() if not nn.parameter.is_lazy(p)}
        wanted = {name: parameter for name, parameter in parameters.items() if name in missing}
        self._filled.update(dict.fromkeys(_layers(module, parameters.keys() - wanted.keys()), self._calls))
        ways = [*_by_prefix(spare, wanted, any_prefix=not any_used), *_by_nest(spare, wanted)] if spare else []
        ways = [way for way in ways if len(way[1]) > len(parameters) / 2]
        if not (ways or any_used) and len(wanted) == len(parameters):
            ways = [(Misfit("foreign", next(iter(spare))) if spare else Misfit("empty"), list(wanted))]
        if ways:
            misfit, names = max(ways, key=lambda way: len(way[1]))
            self._attempts.append(_Attempt(misfit, self._calls, self._places(spare.values()), _layers(module, names)))

    def _places(self, values: Iterable[object]) -> list[tuple[set[int], int]]:
        tensors = (value for value in values if isinstance(value, Tensor) and address(value))
        return [(self._copied.setdefault(t.untyped_storage(), set()), int(t.storage_offset())) for t in tensors]


def _layers(module: nn.Module, parameters: Iterable[str]) -> WeakSet[nn.Module]:
    return WeakSet(module.get_submodule(name.rpartition(".")[0]) for name in parameters)


def _are_its_own(given: object, module: nn.Module) -> bool:
    """As when `state_dict()` is updated with those of a file's tensors that it has names for, and there are none."""
    own = {address(tensor) for tensor in (*module.parameters(), *module.buffers())} - {0}
    values = list(given.values()) if isinstance(given, Mapping) else []
    return bool(values) and all(isinstance(value, Tensor) and address(value) in own for value in values)


def _by_nest(spare: Mapping[str, Any], wanted: Mapping[str, Tensor]) -> Iterator[_Way]:
    for key, value in spare.items():
        for _, names in _by_prefix(value, wanted, any_prefix=True) if isinstance(value, dict) else ():
            yield Misfit("nested", key), names


def _by_prefix(spare: Mapping[str, Any], wanted: Mapping[str, Tensor], *, any_prefix: bool) -> Iterator[_Way]:
    """Without `any_prefix`, one must be part of the other: a decoder may have the shapes of an encoder."""
    by_ending, fitting = defaultdict(list), defaultdict(list)
    for name, parameter in wanted.items():
        for ours, ending in _splits(name):
            by_ending[ending, parameter.shape].append(ours)
    for key, value in spare.items():
        for theirs, ending in _splits(key) if isinstance(key, str) and isinstance(value, Tensor) else ():
            alike = by_ending.get((ending, value.shape), ())
            for ours in alike if len(alike) <= _MOST_ALIKE else ():
                if any_prefix or theirs in ours or ours in theirs:
                    fitting[theirs, ours].append(ending)
    for (theirs, ours), endings in fitting.items():
        yield Misfit("renamed", theirs, ours, endings[0]), [ours + ending for ending in endings]


def _splits(name: str) -> Iterator[tuple[str, str]]:
    """Into a prefix and the rest, which is more than a bare `weight`."""
    parts = name.split(".")
    for cut in range(max(1, len(parts) - 1)):
        yield "".join(f"{part}." for part in parts[:cut]), ".".join(parts[cut:])
