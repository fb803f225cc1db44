"""Leaving a model, and the random state, as they were found."""

import random
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from initcheck.probe.anatomy import Anatomy
from initcheck.probe.task import Task


@contextmanager
def running(anatomy: Anatomy, task: Task) -> Iterator[Undo]:
    """For a pass that is seeded, and leaves no trace."""
    modules = list(anatomy.modules.values())
    with preserved(modules, train=task.train) as undo, seeded(task.seed, *anatomy.devices), ExitStack() as stack:
        if not anatomy.is_local_cpu and any(isinstance(m, nn.RNNBase) and not m.training for m in modules):
            stack.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
            torch.backends.cudnn.enabled = False  # its RNNs have no backward pass in eval mode
        yield undo


@contextmanager
def seeded(seed: int, *devices: torch.device) -> Iterator[None]:
    """Seeds Python, NumPy and torch on the CPU and these devices, of which the first becomes the current one."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)  # torch.manual_seed would also reseed devices that are not ours
        for device in reversed(devices):
            if device.type != "cpu":
                accelerator = torch.get_device_module(device)
                stack.callback(accelerator.set_rng_state, accelerator.get_rng_state(device), device)
                stack.enter_context(torch.accelerator.device_index(device.index))
                accelerator.manual_seed(seed)
        yield


def accelerator_in_use() -> list[torch.device]:
    """The current GPU, if the process has started one. Starting it takes seconds, and some of its memory."""
    if (kind := torch.accelerator.current_accelerator()) is None:
        return []
    module = torch.get_device_module(kind)
    started = getattr(module, "is_initialized", module.is_available)()
    return [torch.device(kind.type, torch.accelerator.current_device_index())] if started else []


class Undo:
    """Tensors to put back at the end of a pass. Weights are copied only when about to be written."""

    def __init__(self) -> None:
        self._values: dict[int, tuple[Tensor, Tensor, Tensor]] = {}
        self._grads: dict[int, tuple[Tensor, Tensor | None, bool, dict[int, Any]]] = {}

    def keep_values(self, tensor: Tensor) -> None:
        if id(tensor) not in self._values:
            self._values[id(tensor)] = (tensor, storage := tensor.data, storage.clone())

    def keep_grad(self, leaf: Tensor) -> None:
        """Also lifts the owner's accumulation hooks, which may be optimizer steps."""
        if id(leaf) not in self._grads:
            hooks = leaf._post_accumulate_grad_hooks
            self._grads[id(leaf)] = (leaf, leaf.grad, leaf.requires_grad, dict(hooks or {}))
            leaf.grad = None
            if hooks:
                hooks.clear()

    def restore(self) -> None:
        for tensor, storage, values in self._values.values():
            tensor.data = storage
            if 0 not in storage.stride():  # an expanded tensor cannot be written, so it has not changed
                storage.copy_(values)
        for leaf, grad, trainable, hooks in self._grads.values():
            leaf.grad = grad
            if leaf.is_leaf:  # one that a reentrant checkpoint returned is none now
                leaf.requires_grad = trainable
            if hooks:
                leaf._post_accumulate_grad_hooks.update(hooks)


@contextmanager
def preserved(modules: Sequence[nn.Module], *, train: bool) -> Iterator[Undo]:
    """Restores attributes, modes, buffers and gradients. To `train`, `modules` must start with the root."""
    undo = Undo()
    root = modules[0] if train and not all(module.training for module in modules) else None
    was_training = root is not None and root.training
    tables: list[dict] = [table for m in modules for table in (vars(m), m._buffers, m._parameters, m._modules)]
    before = [table.copy() for table in tables]
    try:
        for module in modules:
            plain = [value for value in vars(module).values() if type(value) is Tensor and value.is_leaf]
            for tensor in (*module._buffers.values(), *plain):
                if tensor is not None and tensor.layout == torch.strided:
                    undo.keep_values(tensor)
            for parameter in module._parameters.values():
                if parameter is not None:
                    undo.keep_grad(parameter)
        if root is not None:
            root.train()
        with ExitStack() as stack:
            if "torch._dynamo" in sys.modules:  # compiled code would skip the hooks
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())
            yield undo
    finally:
        if root is not None:
            root.train(was_training)  # an override may do more than set the flag
        for table, entries in zip(tables, before, strict=True):
            table.clear()
            table.update(entries)
        undo.restore()
