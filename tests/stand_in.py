"""A device that is not the CPU, for machines with no GPU. Importing it registers it for the rest of the process.

PyTorch treats it as it does a GPU: its tensors refuse NumPy and CPU generators, do not mix with CPU tensors, and have
their backward pass in another thread. The CPU's kernels do the work, so it shows nothing about a GPU's own.
"""

from functools import partial

import torch
from torch import Tensor
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
_ON_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_COPY = aten._copy_from.default
_INDEXING = (aten.index, aten.index_put_, aten._index_put_impl_)  # their indices may be on the CPU
_METADATA = "as_strided view _reshape_alias unfold view_as_real view_as_complex set_.source_Storage_storage_offset"
_WAITING = (aten._local_scalar_dense, aten.equal, aten.nonzero, aten.bincount, aten.masked_select)


class Module(backend_registration._DummyBackendModule):
    generator = torch.Generator()
    waits = 0
    asserted = False  # on a GPU, no call works after an index that is out of range

    def get_rng_state(self, device=None):
        return self.generator.get_state()

    def set_rng_state(self, state, device=None):
        self.generator.set_state(state)

    def manual_seed(self, seed):
        self.generator.manual_seed(seed)

    manual_seed_all = manual_seed


backend_registration._setup_privateuseone_for_python_backend("standin", module := Module())
DEVICE = torch.device("standin", 0)


def _on_host(tensor):
    if tensor.is_cpu:
        return tensor
    storage = getattr(tensor.untyped_storage(), "host", torch.UntypedStorage())
    alias = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return alias.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _on_device(tensor, into=None):
    host = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), DEVICE, host.nbytes())
    storage.host = host
    alias = torch._C._acc.create_empty_tensor((0,), tensor.dtype) if into is None else into
    layout = (tensor.storage_offset(), tensor.shape, tensor.stride())
    return aten.set_.source_Storage_storage_offset.redispatch(_ON_CPU, alias, storage, *layout)


def _run(op, *args, **kwargs):
    with torch._C.DisableTorchFunction(), torch._C._AutoDispatchBelowADInplaceOrView():
        tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, Tensor)]
        strays = [tensor for tensor in tensors if tensor.is_cpu and tensor.ndim]
        if strays and op is not _COPY and op.overloadpacket not in _INDEXING:
            raise RuntimeError(f"Expected all tensors to be on the same device, in {op}")
        if kwargs.get("generator") is not None:
            raise RuntimeError(f"Expected a generator of this device, in {op}")
        module.waits += op.overloadpacket in _WAITING or (op is _COPY and args[1].is_cpu)
        pairs = {id(tensor): (tensor, _on_host(tensor)) for tensor in tensors}
        args, kwargs = tree_map_only(Tensor, lambda tensor: pairs[id(tensor)][1], (args, kwargs))
        kwargs |= {"device": "cpu"} if "device" in kwargs else {}
        if any(argument.name == "generator" and argument.kwarg_only for argument in op._schema.arguments):
            kwargs["generator"] = module.generator
        try:
            result = _copy(*args[:2]) if op is _COPY else op(*args, **kwargs)
        except IndexError:
            module.asserted = True
            raise
        given = {id(alias): tensor for tensor, alias in pairs.values()}
        for tensor, alias in pairs.values():
            if (tensor.shape, tensor.stride()) != (alias.shape, alias.stride()):  # an output that was resized
                _on_device(alias, tensor)
        return tree_map_only(Tensor, lambda t: given[id(t)] if id(t) in given else _on_device(t), result)


def _copy(source, target):
    if source.dtype == target.dtype == torch.bool:  # a transfer keeps each byte, and the CPU's copy makes it 0 or 1
        target.view(torch.uint8).copy_(source.view(torch.uint8))
        return target
    return target.copy_(source)


def _lstm_cell(from_input, from_state, cell, input_bias=None, state_bias=None):
    """PyTorch has this step for GPUs only."""
    gates = from_input + from_state + (0 if input_bias is None else input_bias + state_bias)
    admit, forget, new, emit = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * new.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(from_input, from_state, state, input_bias=None, state_bias=None):
    if input_bias is not None:
        from_input, from_state = from_input + input_bias, from_state + state_bias
    reset, keep, _ = (from_input + from_state).sigmoid().chunk(3, 1)
    new = (from_input.chunk(3, 1)[2] + reset * from_state.chunk(3, 1)[2]).tanh()
    return new + keep * (state - new), new


def _overload(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(aten, packet), overload or "default")


_fallback, _kernels = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_fallback.fallback(_run, "PrivateUse1")
for _name in _METADATA.split():
    _kernels.impl(_name, partial(_overload(_name).redispatch, _ON_CPU), "PrivateUse1")
for _name in ("convolution", "convolution_backward", "native_layer_norm", "native_group_norm"):
    _kernels.impl(_name, partial(_run, _overload(_name)), "PrivateUse1")
_kernels.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradPrivateUse1")
_kernels.impl("_thnn_fused_gru_cell", _gru_cell, "AutogradPrivateUse1")
_kernels.impl("_has_compatible_shallow_copy_type", lambda *_: True, "AutogradPrivateUse1")  # so `to` keeps ties
