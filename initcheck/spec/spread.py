"""Building any model on several ranks, so that none holds all of it.

Every rank runs the same constructor with the same seed. Of a weight that has not been touched for a
while, each keeps only its own slice of the bytes, and the ranks put it together again before any op
sees it. So the weights come out exactly as they would in one process.
"""

import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
import torch.distributed as dist
from torch import Tensor, UntypedStorage, nn
from torch.overrides import TorchFunctionMode

from initcheck.probe import ops
from initcheck.probe.tensors import tensors_among

_KEPT_WHOLE = 1 << 26  # bytes of the weights that were touched last
_SMALLEST = 1 << 14  # bytes
# After these, code that no mode sees may read the memory.
_EXPOSES = {"untyped_storage", "storage", "data_ptr", "numpy", "array", "dlpack", "reduce_ex", "share_memory"}
_READS_ANY = {"backward", "grad"}
_DONE, _GIVING_UP, _ALL = -1, -2, -3
_MISSING_MEMORY = ("storage of size 0", "data is not allocated")


class CannotSpread(Exception):
    """Raised on every rank: they do different work, or code that no mode sees uses a weight."""


class Spread(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._serials = count()
        self._known: WeakKeyDictionary[UntypedStorage, int | None] = WeakKeyDictionary()  # None: must stay whole
        self._slices: WeakKeyDictionary[UntypedStorage, tuple[Tensor, int]] = WeakKeyDictionary()
        # Freed weights keep their place here, since the collector runs at other times on other ranks.
        self._recent: OrderedDict[int, tuple[ref[UntypedStorage], int]] = OrderedDict()
        self._whole = 0
        self._takes_new = True
        self._thread = threading.get_ident()
        self._out_of_step = self._used_elsewhere = False

    @contextmanager
    def building(self) -> Iterator[None]:
        _group()
        hook = nn.modules.module.register_module_parameter_registration_hook(self._registered)
        profiler = threading.getprofile()
        threading.setprofile(self._follow_into_thread)
        try:
            with self:
                yield
        except Exception as error:
            if not self._out_of_step:
                if not (self._used_elsewhere or any(sign in str(error) for sign in _MISSING_MEMORY)):
                    raise
                with suppress(CannotSpread):
                    self._agree(_GIVING_UP)
            raise CannotSpread from error
        finally:
            threading.setprofile(profiler)
            hook.remove()
            self._known.clear()

    @contextmanager
    def handing_over(self) -> Iterator[None]:
        """Shard the model inside. Whatever still refers to the constructor's tensors is whole again afterwards."""
        self._takes_new = False  # shards differ between ranks
        self._agree(_DONE)
        yield
        with torch._C.DisableTorchFunction():
            self._gather_all()
        self._known.clear()
        self._recent.clear()

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        op, _ = ops.identify(func)
        if op in ops.METADATA:
            return func(*args, **kwargs)
        operands = tensors_among(args, kwargs)
        if threading.get_ident() != self._thread:  # the ranks could not keep in step there
            if any(storage in self._known for storage in map(_storage, operands) if storage is not None):
                self._used_elsewhere = True
                raise CannotSpread
            return func(*args, **kwargs)
        if op in _READS_ANY and func.__name__ != "__get__":
            self._gather_all()
        for tensor in operands:
            self._touch(tensor, is_weight=isinstance(tensor, nn.Parameter), exposed=op in _EXPOSES)
        result = func(*args, **kwargs)
        if op == "set":  # as `Module.to` swaps the values
            self._touch(args[0], is_weight=isinstance(args[0], nn.Parameter))
        elif op == "clone" and (source := _storage(operands[0])) is not None:  # as `deepcopy` makes a weight
            self._touch(result, is_weight=source in self._known and result.nbytes == source.nbytes())
        self._spread_oldest(keep=len(operands) + 1)
        return result

    def _follow_into_thread(self, *event: object) -> None:
        """A mode holds for one thread only, and an op on a weight that is spread would crash the process."""
        sys.setprofile(None)
        self.__enter__()

    def _registered(self, module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        if threading.get_ident() == self._thread:
            with torch._C.DisableTorchFunction():
                self._touch(parameter, is_weight=True)
                self._spread_oldest(keep=1)

    def _touch(self, tensor: Tensor, *, is_weight: bool, exposed: bool = False) -> None:
        if (storage := _storage(tensor)) is None:
            return
        if storage in self._slices:
            self._gather(storage)
        if exposed:
            self._known[storage] = None
        elif is_weight and self._takes_new and storage not in self._known and storage.nbytes() >= _SMALLEST:
            self._known[storage] = next(self._serials)
        if (serial := self._known.get(storage)) is not None:
            self._whole += storage.nbytes() - self._recent.pop(serial, (None, 0))[1]
            self._recent[serial] = (ref(storage), storage.nbytes())

    def _spread_oldest(self, keep: int) -> None:
        while self._whole > _KEPT_WHOLE and len(self._recent) > keep:
            _, (held, size) = self._recent.popitem(last=False)
            self._whole -= size
            if (storage := held()) is not None and self._known[storage] is not None and storage.resizable():
                length = -(-size // dist.get_world_size())
                own = _bytes(storage)[dist.get_rank() * length :][:length]
                self._slices[storage] = (torch.cat([own, own.new_zeros(length - len(own))]), size)
                storage.resize_(0)

    def _gather(self, storage: UntypedStorage) -> None:
        own, size = self._slices[storage]
        self._agree(self._known[storage] or 0, size)
        del self._slices[storage]
        storage.resize_(size)
        for rank, part in enumerate(_bytes(storage).split(len(own))):
            dist.broadcast(part.copy_(own[: len(part)]) if rank == dist.get_rank() else part, rank, _group())

    def _gather_all(self) -> None:
        self._agree(_ALL)
        held = {self._known[storage]: storage for storage in self._slices}
        everywhere: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(everywhere, set(held), _group())
        for serial in sorted(set.intersection(*everywhere)):  # the rest is garbage that one rank has yet to collect
            self._gather(held[serial])

    def _agree(self, serial: int, size: int = 0) -> None:
        """A factory may have caught the first sign of trouble, so that is remembered."""
        if not self._out_of_step:
            own = [_GIVING_UP, 0] if self._used_elsewhere else [serial, size]
            wanted = [torch.zeros(2, dtype=torch.int64, device="cpu") for _ in range(dist.get_world_size())]
            dist.all_gather(wanted, torch.tensor(own, device="cpu"), _group())
            self._out_of_step = own[0] == _GIVING_UP or any(other.tolist() != own for other in wanted)
        if self._out_of_step:
            raise CannotSpread


def _storage(tensor: Tensor) -> UntypedStorage | None:
    plain = type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu and tensor.layout == torch.strided
    return tensor.untyped_storage() if plain else None


def _bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)


@cache
def _group() -> Any:
    """Its own, since the weights are in host memory, and a factory may use the default group."""
    return dist.new_group(backend="gloo")
