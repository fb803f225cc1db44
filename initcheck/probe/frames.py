"""One call of a module, and what a module is when its ops spell out a formula."""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from initcheck.probe import ops, roles
from initcheck.probe.graph import Tag
from initcheck.probe.roles import Meaning
from initcheck.record import Role, Traits


@dataclass(slots=True)
class Frame:
    name: str
    module: nn.Module
    inputs: list[tuple[torch.Size, Tag]]
    first_node: int
    # A formula, such as a hand-written GELU or RMSNorm, is one layer whatever ops spell it out.
    formula: bool
    inner: list[tuple[str, Meaning]] = field(default_factory=list)
    random: bool = False


def is_formula(module: nn.Module) -> bool:
    if module._modules or type(module).__module__.startswith("torch.nn."):
        return False
    return not any(p is not None and roles.is_matrix(p) for p in module._parameters.values())


def formula_role(frame: Frame, output: Tensor) -> tuple[Role, Traits]:
    """What a module is, from the ops that it ran."""
    module, meanings = frame.module, [meaning for _, meaning in frame.inner]
    found = {meaning.role for meaning in meanings}
    if "norm" in found:
        seen = max(meaning.traits.epsilon for meaning in meanings)
        epsilon = getattr(module, "eps", getattr(module, "variance_epsilon", seen))
        return "norm", Traits(epsilon=epsilon if isinstance(epsilon, float) else 0.0)
    if frame.random:
        return "dropout", Traits()
    if "pool" in found and output.numel() < frame.inputs[0][0].numel():
        return "pool", Traits()
    if "sum" in found:
        return "sum", Traits()
    if "activation" in found:
        traits = next(meaning.traits for meaning in meanings if meaning.role == "activation")
        self_gated = any(op in ops.PRODUCTS and not meaning.linear for op, meaning in frame.inner)
        gated_names = {"tanh": "gelu", "sigmoid": "silu", "softplus": "mish", "relu6": "hardswish"}
        if self_gated:
            traits = Traits(gated_names.get(traits.activation or "", "gelu"))
        if traits.activation == "sin":
            traits = traits._replace(multiplier=meanings[0].traits.multiplier)
        return "activation", traits
    return ("gain" if "gain" in found else "other"), Traits()
