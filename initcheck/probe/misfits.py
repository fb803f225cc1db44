"""Calls of `load_state_dict` that left a module as it was, which `strict=False` keeps quiet about."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import wraps
from itertools import takewhile
from typing import Any, NamedTuple
from weakref import WeakSet

from torch import Tensor, nn

from initcheck.probe import ops
from initcheck.probe.anatomy import Anatomy
from initcheck.probe.tensors import address
from initcheck.record import Misfit

type _Way = tuple[Misfit, list[str]]  # to make a checkpoint fit, and the parameters that it would fill


class _Attempt(NamedTuple):
    misfit: Misfit
    offered: frozenset[str]
    layers: WeakSet[nn.Module]  # that it should have filled; the module that it was called on may be gone


class Misfits:
    def __init__(self) -> None:
        self._attempts: list[_Attempt] = []
        self._filled: WeakSet[nn.Module] = WeakSet()
        self._used: set[str] = set()
        self._edited = False  # something was written since the last `state_dict()`

    @contextmanager
    def watching(self) -> Iterator[None]:
        """PyTorch's hooks on loading go on one module, which would have to exist already."""
        own_load = nn.Module.load_state_dict

        @wraps(own_load)
        def load(module: nn.Module, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
            idle = not self._edited and _are_its_own(state_dict, module)
            result = own_load(module, state_dict, *args, **kwargs)
            self._note(module, {} if idle else state_dict, set(result.unexpected_keys))
            return result

        nn.Module.load_state_dict = load  # type: ignore[assignment]
        try:
            yield
        finally:
            nn.Module.load_state_dict = own_load  # type: ignore[method-assign]

    def follow(self, func: Callable, args: tuple) -> None:
        op, writes = ops.identify(func)
        if op == "detach" and isinstance(args[0], nn.Parameter):
            self._edited = False
        elif writes and op != "set":  # which is how `torch.load` makes its tensors
            self._edited = True

    def found(self, anatomy: Anatomy, loaded: frozenset[str]) -> Iterator[Misfit]:
        filled = [name for name, module in anatomy.modules.items() if module in self._filled]
        for misfit, offered, layers in self._attempts:
            names = [name for name, module in anatomy.modules.items() if module in layers]
            alike = takewhile(lambda parts: len(set(parts)) == 1, zip(*(n.split(".") for n in names), strict=False))
            prefix = ".".join(parts[0] for parts in alike)
            # Where nothing shows that the tensors belong here, they may have been offered to each part in turn.
            served = self._used & offered or any(name.startswith(prefix) for name in (*loaded, *filled))
            if names and (misfit.kind in ("renamed", "nested") or not served):
                yield misfit._replace(module=prefix, layers=len(names))

    def _note(self, module: nn.Module, given: Mapping[str, Any], unexpected: set[str]) -> None:
        parameters = {name: p for name, p in module.named_parameters() if not nn.parameter.is_lazy(p)}
        used = given.keys() - unexpected
        filled = _layers(module, parameters.keys() & used)
        self._used |= used
        self._filled |= filled
        self._attempts = [tried for tried in self._attempts if len(tried.layers & filled) < len(tried.layers) / 2]
        wanted = {name: parameter for name, parameter in parameters.items() if name not in used}
        spare = {key: value for key, value in given.items() if key not in used}
        ways = [*_by_prefix(spare, wanted, any_prefix=not used), *_by_nest(spare, wanted)]
        ways = [way for way in ways if len(way[1]) > len(parameters) / 2]
        if not (ways or used):
            ways = [(Misfit("foreign", next(iter(spare))) if spare else Misfit("empty"), list(wanted))]
        if ways:
            misfit, names = max(ways, key=lambda way: len(way[1]))
            self._attempts.append(_Attempt(misfit, frozenset(given), _layers(module, names)))


def _layers(module: nn.Module, parameters: Iterable[str]) -> WeakSet[nn.Module]:
    return WeakSet(module.get_submodule(name.rpartition(".")[0]) for name in parameters)


def _are_its_own(given: object, module: nn.Module) -> bool:
    """As when `state_dict()` is updated with those of a file's tensors that it has names for, and there are none."""
    return isinstance(given, Mapping) and all(
        isinstance(value := given.get(name), Tensor) and address(value) == address(parameter) != 0
        for name, parameter in module.named_parameters()
    )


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
            for ours in by_ending.get((ending, value.shape), ()):
                if any_prefix or theirs in ours or ours in theirs:
                    fitting[theirs, ours].append(ending)
    for (theirs, ours), endings in fitting.items():
        yield Misfit("renamed", theirs, ours, endings[0]), [ours + ending for ending in endings]


def _splits(name: str) -> Iterator[tuple[str, str]]:
    """Into a prefix and the rest. Only a first part may be a number, or every block would pair with every other."""
    parts = name.split(".")
    for cut in range(max(1, len(parts) - 1)):
        yield "".join(f"{part}." for part in parts[:cut]), ".".join(parts[cut:])
        if cut and parts[cut].isdigit():
            return
