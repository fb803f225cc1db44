"""A model's modules, parameters and buffers by name, gathered in one walk."""

from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor, nn

from initcheck.errors import InitcheckError
from initcheck.probe.tensors import is_sharded


class Anatomy:
    def __init__(self, wrapped: nn.Module) -> None:
        self.model = model = unwrapped(wrapped)
        self.modules: dict[str, nn.Module] = {}
        self.parameters: dict[str, nn.Parameter] = {}
        self.buffers: dict[str, Tensor] = {}
        self.aliases: dict[str, list[str]] = {}  # the later names of a tied parameter
        self.repeated: dict[str, list[str]] = {}  # the later names of a module listed twice by one parent
        self.first_name: dict[int, str] = {}
        for name, module in model.named_modules(remove_duplicate=False):
            first = self.first_name.setdefault(id(module), name)
            if first == name:
                self.modules[name] = module
            elif first.rpartition(".")[0] == name.rpartition(".")[0] and any(True for _ in module.parameters()):
                self.repeated.setdefault(first, []).append(name)
            for full, parameter in _own(name, module._parameters):
                first = self.first_name.setdefault(id(parameter), full)
                if first == full:
                    self.parameters[full] = parameter  # type: ignore[assignment]
                else:
                    self.aliases.setdefault(first, []).append(full)
            for full, buffer in _own(name, module._buffers):
                if self.first_name.setdefault(id(buffer), full) == full:
                    self.buffers[full] = buffer
        replicated = isinstance(getattr(wrapped, "_orig_mod", wrapped), nn.parallel.DistributedDataParallel)
        self.distributed = replicated or any(map(is_sharded, self.parameters.values()))

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        return {**self.parameters, **self.buffers}

    @cached_property
    def device(self) -> torch.device:
        if unplaced := [name for name, tensor in self.parameters.items() if tensor.is_meta]:
            raise InitcheckError(
                f"{unplaced[0]} is on the meta device and has no values. Call to_empty and initialize "
                "the model; in a spec, set model.meta and model.setup."
            )
        return next((tensor.device for tensor in self.tensors.values()), torch.device("cpu"))

    @cached_property
    def devices(self) -> tuple[torch.device, ...]:
        """`device` first."""
        return tuple(dict.fromkeys([self.device, *(parameter.device for parameter in self.parameters.values())]))

    @property
    def is_local_cpu(self) -> bool:
        return all(device.type == "cpu" for device in self.devices) and not self.distributed

    def owner(self, name: str) -> nn.Module:
        return self.model.get_submodule(name.rpartition(".")[0])

    def locate(self, stranger: Tensor, inside: str) -> str | None:
        """The name of a parameter that was swapped in after the walk, as FSDP does for each forward."""
        for name, module in self.modules[inside].named_modules(prefix=inside):
            for full, parameter in _own(name, module._parameters):
                if parameter is stranger:
                    return full if full in self.parameters else self._tied_name(full)
        return self.locate(stranger, "") if inside else None

    def holder(self, stranger: Tensor) -> str | None:
        """The plain attribute that holds a parameter which the model does not register."""
        for name, module in self.modules.items():
            for attribute, value in vars(module).items():
                if attribute not in ("_modules", "_parameters") and holds(value, stranger):
                    return f"{name}.{attribute}".lstrip(".")
        return None

    def _tied_name(self, alias: str) -> str | None:
        return next((name for name, aliases in self.aliases.items() if alias in aliases), None)


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside `torch.compile`, DataParallel or DDP, whose names are the user's own."""
    while True:
        if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
            model = model.module
        elif "_orig_mod" in model._modules:
            model = model.get_submodule("_orig_mod")
        else:
            return model


def _own(prefix: str, members: dict) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in members.items():
        if tensor is not None:
            yield (f"{prefix}.{name}" if prefix else name), tensor


def holds(value: object, tensor: Tensor, depth: int = 3) -> bool:
    if isinstance(value, nn.Module):
        return any(parameter is tensor for parameter in value.parameters())
    if depth and isinstance(value, list | tuple | dict):
        parts = value.values() if isinstance(value, dict) else value
        return any(holds(part, tensor, depth - 1) for part in parts)
    return value is tensor
