"""Whether a LoRA adapter is a fresh draw, which the signs for wide matrices cannot tell."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np
from torch import Tensor

from initcheck import low_rank
from initcheck.probe import samples
from initcheck.probe.anatomy import Anatomy
from initcheck.probe.sharded import whole
from initcheck.record import Parameter, Pass
from initcheck.structure import role_of

_UNITS, _RANKS = 1024, 16
_EVIDENCE = 6.0  # standard errors
_PLAIN = (True, False, "gaussian")  # peft's starts that only draw


def start_methods(anatomy: Anatomy) -> dict[str, str]:
    """By second matrix, where peft was given a method that leaves the model as it was without a zero there."""
    found: dict[str, str] = {}
    for prefix, holder in anatomy.modules.items():
        configs = vars(holder).get("peft_config")  # a user's module may keep one config under that name
        for key, config in configs.items() if isinstance(configs, dict) else ():
            if (method := getattr(config, "init_lora_weights", True)) not in _PLAIN:
                layers = (name for name, module in holder.named_modules(prefix=prefix) if "lora_B" in module._modules)
                found |= {f"{name}.lora_B.{key}.weight": str(method) for name in layers}
    return found


def with_origins(
    anatomy: Anatomy,
    parameters: Mapping[str, Parameter],
    seen: Pass,
    loaded: frozenset[str],
    methods: Mapping[str, str],
) -> dict[str, Parameter]:
    """The parameters, with each adapter's marked as pretrained or not."""
    found = dict(parameters)
    adapters = [a for a in low_rank.adapters(seen.layers, parameters) if a.up.std > 0 and len(a.up.shape) > 1]
    adapters = [a for a in adapters if a.up.name not in loaded]
    corners: dict[str, list[np.ndarray]] = defaultdict(list)
    for adapter, corner in zip(adapters, samples.arrays([_corner(anatomy, a.up) for a in adapters]), strict=True):
        corners[role_of(adapter.up.name)] += [] if adapter.up.clones > 0.9 else [corner]
    trained = {role for role, group in corners.items() if _ranks_line_up(group)}
    # PiSSA, OLoRA and their kin move a part of the base weight into the adapter.
    cut_out = {name for name, method in methods.items() if method != "orthogonal"}
    for base, down, up, *_ in adapters:
        kept = base.pretrained if up.name in cut_out else role_of(up.name) in trained
        found[up.name] = up._replace(pretrained=kept)
        found[down.name] = down._replace(pretrained=kept or down.pretrained)
    return found


def _corner(anatomy: Anatomy, up: Parameter) -> Tensor:
    """As units by ranks. It is a copy, so that a gathered weight can go."""
    values = whole(anatomy.parameters[up.name].detach()).movedim(min(up.use.unit_axis, 1), 0)
    return values.flatten(1)[:_UNITS, :_RANKS].clone()


def _ranks_line_up(ups: list[np.ndarray]) -> bool:
    """Training from zero moves all columns along the same few gradients. Drawn columns are unrelated."""
    pairs = chi_square = 0
    for up in ups:
        with np.errstate(all="ignore"):
            cosines = np.atleast_2d(np.corrcoef(up, rowvar=False))[np.triu_indices(up.shape[1], 1)]
        pairs, chi_square = pairs + len(cosines), chi_square + (len(up) - 1) * (cosines**2).sum()
    return bool(chi_square > samples.chi_square_limit(pairs, _EVIDENCE))
