"""What can be read off a model without running it."""

import math

import torch
from torch import nn

from initcheck.probe import samples
from initcheck.probe.anatomy import Anatomy
from initcheck.record import Pass


def bad_statistics(anatomy: Anatomy) -> dict[str, str]:
    """Running statistics that train mode never reads, and that break the model in eval mode."""
    names = [name for name in anatomy.buffers if name.rpartition(".")[2] in ("running_mean", "running_var")]
    found = {}
    for name, values in zip(names, samples.arrays([anatomy.buffers[name] for name in names]), strict=True):
        if not math.isfinite(values.sum()):
            found[name] = "is not finite"
        elif name.endswith("var") and values.min() < 0:
            found[name] = "is negative"
        elif name.endswith("var") and values.max() == 0:
            found[name] = "is zero"
    return found


def broken_ties(anatomy: Anatomy) -> tuple[tuple[str, ...], ...]:
    """Ties that a transformers model declares and does not have. A tie's second name is no parameter's own."""
    declared = getattr(anatomy.model, "all_tied_weights_keys", None) or {}
    own = anatomy.parameters
    return tuple((source, copy) for copy, source in declared.items() if copy in own and source in own)


def adapter_changes(anatomy: Anatomy, seen: Pass) -> dict[str, float]:
    """For each peft LoRA layer, its update against its base layer's output, both as RMS."""
    by_module = {layer.module: layer for layer in seen.layers if layer.role == "weight"}
    changes = {}
    for name, module in anatomy.modules.items():
        if not (getattr(type(module), "adapter_layer_names", None) and "lora_B" in module._modules):
            continue
        for adapter, scaling in module.scaling.items():  # type: ignore[union-attr, operator]
            update, base = by_module.get(f"{name}.lora_B.{adapter}"), by_module.get(f"{name}.base_layer")
            if update and base and base.rms > 0 and not _subtracted_from_base(anatomy.model, adapter):
                changes[f"{name}.lora_B.{adapter}"] = scaling * update.rms / base.rms
    return changes


def _subtracted_from_base(model: nn.Module, adapter: str) -> bool:
    """PiSSA, OLoRA and their kin move part of the base weight into the adapter; the sum is unchanged."""
    method = getattr(getattr(model, "peft_config", {}).get(adapter), "init_lora_weights", True)
    return isinstance(method, str) and method != "gaussian"


def has_lazy_tensors(anatomy: Anatomy) -> bool:
    return any(torch.nn.parameter.is_lazy(tensor) for tensor in anatomy.tensors.values())
