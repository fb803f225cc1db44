"""Watching a model being built: memory that nothing wrote, ties that broke, and who made each layer."""

import inspect
import sysconfig
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from initcheck.probe import filler, ops
from initcheck.probe.anatomy import Anatomy
from initcheck.probe.loading import Loading
from initcheck.probe.misfits import Misfits
from initcheck.record import Build

_NOT_THE_USERS = (*{sysconfig.get_path(name) for name in ("stdlib", "purelib")}, str(Path(__file__).parents[1]), "<")
_EMPTIES = (torch.empty, torch.empty_like, torch.Tensor.new_empty)


class Watch(TorchFunctionMode):
    """Under `watching`, new floats are NaN, integers their maximum, and booleans the byte 255."""

    def __init__(self) -> None:
        super().__init__()
        self.loading, self._misfits = Loading(), Misfits()
        self.finds_origins = True
        self.origins: WeakKeyDictionary[nn.Module, tuple[str, int]] = WeakKeyDictionary()
        self._assigned: WeakKeyDictionary[nn.Module, dict[str, object]] = WeakKeyDictionary()
        self._holders: dict[int, tuple[ref[nn.Module], str]] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        fills = torch.utils.deterministic
        before = (torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled())
        filled_before = fills.fill_uninitialized_memory  # type: ignore[attr-defined]
        registration = nn.modules.module.register_module_parameter_registration_hook(self._registered)
        try:
            # The public switch also imports the compiler, which takes over a second.
            torch._C._set_deterministic_algorithms(True, warn_only=True)
            fills.fill_uninitialized_memory = True  # type: ignore[attr-defined]
            with self, self._misfits.watching():
                yield
        finally:
            registration.remove()
            torch._C._set_deterministic_algorithms(before[0], warn_only=before[1])
            fills.fill_uninitialized_memory = filled_before  # type: ignore[attr-defined]

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _EMPTIES and result.dtype == torch.bool and result.ndim:
            result.view(torch.uint8).fill_(filler.BYTE)  # PyTorch's own filler, True, is a valid value
        op, writes = ops.identify(func)
        self.loading.follow(op, ops.written_by(op, writes, args, kwargs or {}), args, result)
        self._misfits.follow(op, writes, args)
        return result

    def _registered(self, module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        # A token outlives the parameter, so it still shows the tie after `to_empty` has replaced both ends.
        holder, slot = self._holders.get(id(parameter), (ref(module), name))
        earlier = holder()
        shared = earlier is not None and earlier._parameters.get(slot) is parameter
        if not shared:
            self.loading.note_new(parameter)
        token = self._assigned.get(earlier, {}).get(slot) if shared and earlier is not None else None
        self._assigned.setdefault(module, {})[name] = token or object()
        self._holders[id(parameter)] = (ref(module), name)
        frame = inspect.currentframe() if self.finds_origins else None
        while frame and frame.f_code.co_filename.startswith(_NOT_THE_USERS):
            frame = frame.f_back
        if frame:
            self.origins.setdefault(module, (frame.f_code.co_filename, frame.f_lineno))

    def summary(self, anatomy: Anatomy) -> Build:
        groups: dict[object, dict[int, str]] = defaultdict(dict)
        for prefix, module in anatomy.modules.items():
            for name, token in self._assigned.get(module, {}).items():
                if (parameter := module._parameters.get(name)) is not None:
                    groups[token].setdefault(id(parameter), f"{prefix}.{name}".lstrip("."))
        loaded = self.loading.loaded(anatomy)
        return Build(
            watched=True,
            unfilled=tuple(filler.shares(anatomy.buffers)),
            broken_ties=tuple(tuple(names.values()) for names in groups.values() if len(names) > 1),
            loaded=loaded,
            overwritten=self.loading.overwritten(anatomy),
            misfits=tuple(self._misfits.found(anatomy, loaded)),
            origins={name: self.origins[module] for name, module in anatomy.modules.items() if module in self.origins},
        )
