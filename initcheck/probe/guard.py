"""Undoing what a forward pass writes into the weights, for the passes that the tracer does not watch."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from initcheck.probe import ops
from initcheck.probe.anatomy import Anatomy
from initcheck.probe.state import Undo
from initcheck.probe.tensors import address, is_transformed


@contextmanager
def weights_kept(anatomy: Anatomy) -> Iterator[None]:
    undo = Undo()
    try:
        with _Guard(anatomy, undo):
            yield
    finally:
        undo.restore()


class _Guard(TorchFunctionMode):
    def __init__(self, anatomy: Anatomy, undo: Undo) -> None:
        super().__init__()
        self._undo = undo
        self._by_storage: dict[int, list[Tensor]] = defaultdict(list)
        for tensor in anatomy.tensors.values():
            if not nn.parameter.is_lazy(tensor) and (storage := _storage(tensor)):
                self._by_storage[storage].append(tensor)

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        for tensor in () if is_transformed() else ops.written_by(*ops.identify(func), args, kwargs):
            for owner in self._by_storage.get(_storage(tensor), ()):
                self._undo.keep_values(owner)
        return func(*args, **kwargs)


def _storage(tensor: Tensor) -> int:
    """The same for all views of it."""
    return address(tensor) and tensor.untyped_storage().data_ptr()
