"""Which weights a build loads, and which of those it then draws again.

Parameters go by their ids: PyTorch cannot convert a sharded one that has a weak reference.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from initcheck.probe.anatomy import Anatomy
from initcheck.probe.pretrained import is_marked_loaded

_DRAWS = frozenset({"normal", "uniform", "kaiming_uniform", "constant", "fill", "zero"})
_TRANSFERS = frozenset({"copy", "set", "setitem", "add", "lerp"})  # of another tensor's values


class Loading:
    def __init__(self) -> None:
        self._loaded: dict[int, int] = {}  # a parameter: its version once loaded
        self._overwritten: dict[int, bool] = {}  # false once other values were put back
        self._behind = WeakIdKeyDictionary()  # a loaded parameter's `.data` or `detach()`: its id

    def follow(self, op: str, written: list[Tensor], args: tuple, result: Any) -> None:
        """Call it straight from `__torch_function__`, after each op."""
        if op in ("data", "detach") and args and type(result) is Tensor and (owner := self._loaded_owner(args[0])):
            self._behind[result] = owner
        for target in written if op in _DRAWS or op in _TRANSFERS else ():
            caller, whole = sys._getframe(2), target if target._base is None else target._base
            if caller.f_code.co_name == "_load_from_state_dict" and op == "copy" and _is_from_file(args[1]):
                self.note_loaded(target)
            elif not (owner := self._loaded_owner(whole)):
                continue
            elif op in _DRAWS or caller.f_globals is vars(nn.init):
                if whole.numel() == target.numel():
                    self._overwritten[owner] = True
            elif owner in self._overwritten and isinstance(args[-1], Tensor):
                self._overwritten[owner] = False

    def note_loaded(self, tensor: Tensor) -> None:
        if isinstance(tensor, nn.Parameter):
            self._loaded[id(tensor)] = tensor._version
            self._overwritten.pop(id(tensor), None)

    def note_new(self, parameter: Tensor) -> None:
        """It may have the id of one that is gone, such as a head that was cut off."""
        self._loaded.pop(id(parameter), None)
        self._overwritten.pop(id(parameter), None)

    def loaded(self, anatomy: Anatomy) -> frozenset[str]:
        """What was filled from a file, and not written since unless it was put back."""
        return frozenset(name for name, p in anatomy.parameters.items() if self._holds_its_load(p))

    def overwritten(self, anatomy: Anatomy) -> frozenset[str]:
        return frozenset(name for name, p in anatomy.parameters.items() if self._overwritten.get(id(p)))

    @contextmanager
    def across_new_parameters(self, model: nn.Module) -> Iterator[None]:
        """For sharding, which replaces each parameter under its name."""
        loaded, overwritten = self.loaded(Anatomy(model)), self.overwritten(Anatomy(model))
        yield
        self._loaded = {id(p): p._version for p in map(model.get_parameter, loaded)}
        self._overwritten = dict.fromkeys(map(id, map(model.get_parameter, overwritten)), True)

    def _holds_its_load(self, parameter: Tensor) -> bool:
        if id(parameter) in self._overwritten:
            return not self._overwritten[id(parameter)]
        return self._loaded.get(id(parameter)) == parameter._version or is_marked_loaded(parameter)

    def _loaded_owner(self, tensor: Tensor) -> int | None:
        if isinstance(tensor, nn.Parameter):
            return id(tensor) if id(tensor) in self._loaded or is_marked_loaded(tensor) else None
        return self._behind.get(tensor)


def _is_from_file(source: Any) -> bool:
    """Unlike a model's own memory, what a file gave cannot be resized."""
    return type(source) is Tensor and source.layout == torch.strided and not source.untyped_storage().resizable()
