"""Which weights a build loads, and which of those it then draws again.

Parameters go by their ids: PyTorch cannot convert a sharded one that has a weak reference.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from initcheck.probe import ops
from initcheck.probe.anatomy import Anatomy
from initcheck.probe.pretrained import is_marked_loaded

_DRAWS = frozenset({"normal", "uniform", "kaiming_uniform", "constant", "fill", "zero"})


class Loading:
    def __init__(self) -> None:
        self._loaded: dict[int, int] = {}  # a parameter: its version once loaded
        self._overwritten: set[int] = set()
        self._behind = WeakIdKeyDictionary()  # the `.data` of a loaded parameter, whose writes change no version

    def follow(self, func: Callable, args: tuple, kwargs: dict, result: Any) -> None:
        """Call it straight from `__torch_function__`, after each op."""
        op, writes = ops.identify(func)
        if op == "data" and (owner := self._loaded_owner(args[0])):
            self._behind[result] = owner
        for target in ops.written_by(op, writes, args, kwargs) if op == "copy" or op in _DRAWS else ():
            caller = sys._getframe(2)
            if caller.f_code.co_name == "_load_from_state_dict" and op == "copy" and _is_from_file(args[1]):
                self.note_loaded(target)
            elif owner := self._loaded_owner(target):
                if op in _DRAWS or caller.f_globals is vars(nn.init):
                    self._overwritten.add(owner)
                else:
                    self._overwritten.discard(owner)

    def note_loaded(self, tensor: Tensor) -> None:
        if isinstance(tensor, nn.Parameter):
            self._loaded[id(tensor)] = tensor._version
            self._overwritten.discard(id(tensor))

    def note_new(self, parameter: Tensor) -> None:
        """It may have the id of one that is gone, such as a head that was cut off."""
        self._loaded.pop(id(parameter), None)
        self._overwritten.discard(id(parameter))

    def loaded(self, anatomy: Anatomy) -> frozenset[str]:
        """What was filled from a file, and not written since."""
        kept = ((name, p) for name, p in anatomy.parameters.items() if id(p) not in self._overwritten)
        return frozenset(name for name, p in kept if self._loaded.get(id(p)) == p._version or is_marked_loaded(p))

    def overwritten(self, anatomy: Anatomy) -> frozenset[str]:
        return frozenset(name for name, p in anatomy.parameters.items() if id(p) in self._overwritten)

    @contextmanager
    def across_new_parameters(self, model: nn.Module) -> Iterator[None]:
        """For sharding, which replaces each parameter under its name."""
        loaded, overwritten = self.loaded(Anatomy(model)), self.overwritten(Anatomy(model))
        yield
        self._loaded = {id(p): p._version for p in map(model.get_parameter, loaded)}
        self._overwritten = set(map(id, map(model.get_parameter, overwritten)))

    def _loaded_owner(self, tensor: Tensor) -> int | None:
        """The loaded parameter that it is the whole of."""
        if tensor._base is not None and tensor._base.numel() == tensor.numel():
            tensor = tensor._base
        if isinstance(tensor, nn.Parameter):
            return id(tensor) if id(tensor) in self._loaded or is_marked_loaded(tensor) else None
        return self._behind.get(tensor)


def _is_from_file(source: Any) -> bool:
    """Unlike a model's own memory, what a file gave cannot be resized."""
    return type(source) is Tensor and source.layout == torch.strided and not source.untyped_storage().resizable()
