"""A repair as data: `init:` rules, and the same as a stand-alone function."""

import glob
import inspect
import re
import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import filter as matching
from typing import Any

from torch import nn

from initcheck.probe.anatomy import unwrapped
from initcheck.report.report import Report
from initcheck.schemes import draws
from initcheck.schemes.apply import Plan, apply_rules
from initcheck.spec import yaml_text
from initcheck.spec.schema import InitRule
lazy from initcheck.report.lines import plain
lazy from initcheck.report.repair import recipe_lines

Choices = dict[str, dict[str, Any]]  # tensor name: a rule without its `match`
_HEADER = '"""An initialization written by `initcheck fix`. Call `initialize(model)` on the built model."""'


@dataclass(frozen=True, repr=False)
class Recipe:
    rules: list[dict[str, Any]]  # as in a spec's `init:`; empty when nothing was changed
    before: Report
    after: Report
    method: str
    choices: Choices
    seed: int
    plan: Plan
    kept: tuple[str, ...]  # not redrawn, because they show signs of training

    def apply(self, model: nn.Module, seed: int | None = None) -> None:
        rules = [InitRule.model_validate(rule) for rule in self.rules]
        apply_rules(unwrapped(model), rules, self.seed if seed is None else seed)

    def to_yaml(self) -> str:
        return yaml_text.dump({"init": self.rules})

    def to_python(self) -> str:
        """A module that needs only torch. Its `initialize(model)` gives the values that were checked."""
        return python_source(self.plan, self.seed)

    def __repr__(self) -> str:
        return plain(recipe_lines(self, []))


def as_rules(choices: Choices, every_name: Sequence[str]) -> list[dict[str, Any]]:
    """One rule for each distinct choice, with globs where they say exactly the same."""
    groups: dict[str, list[str]] = defaultdict(list)
    for name, rule in choices.items():
        groups[repr(rule)].append(name)
    rules = []
    for names in groups.values():
        patterns = globs(names, every_name)
        rules.append({"match": patterns[0] if len(patterns) == 1 else patterns, **choices[names[0]]})
    return rules


def globs(names: list[str], every_name: Sequence[str]) -> list[str]:
    wanted, patterns = set(names), []
    covered: set[str] = set()
    tried: set[str] = set()
    for name in names:
        if name in covered:
            continue
        escaped = glob.escape(name)
        last = escaped.rpartition(".")[2]
        for pattern in (f"*.{last}", re.sub(r"\d+", "*", escaped), re.sub(r"\d+", "*", escaped, count=1)):
            if len(names) > 1 and pattern not in tried:
                tried.add(pattern)
                if len(matched := matching(every_name, pattern)) > 1 and name in matched and wanted.issuperset(matched):
                    patterns.append(pattern)
                    covered.update(matched)
                    break
        else:
            patterns.append(name)
    return patterns


def python_source(plan: Plan, seed: int) -> str:
    sources = {
        name: inspect.getsource(function)
        for name, function in vars(draws).items()
        if getattr(function, "__module__", "") == draws.__name__
    }
    needed = ["fill", *dict.fromkeys(scheme.__name__ for scheme, _ in plan.values())]
    for name in needed:
        needed += [
            other for other in sources if other not in needed and re.search(rf"(?<![\w.]){other}\(", sources[name])
        ]
    rows = "".join(f"        {name!r}: ({scheme.__name__}, {options!r}),\n" for name, (scheme, options) in plan.items())
    main = (
        f"def initialize(model: torch.nn.Module, seed: int = {seed}) -> None:\n"
        f"    plan = {{\n{rows}    }}\n"
        "    while hasattr(model, '_orig_mod') or type(model).__name__.endswith('DataParallel'):\n"
        "        model = next(model.children())\n"
        "    tensors = dict(model.named_buffers()) | dict(model.named_parameters())\n"
        "    for name, (scheme, options) in plan.items():\n"
        "        fill(tensors, name, scheme, options, seed)\n"
    )
    body = "\n\n".join([main, *(re.sub(r"  # type: .*", "", sources[name]) for name in needed)])
    imports = (
        "import math\n" * ("math." in body) + "import zlib\nfrom collections.abc import Callable\n\nimport torch\n"
    )
    return _signed(f"{_HEADER}\n\n{imports}\n\n{body}")


def is_unedited(source: str) -> bool:
    """Whether `python_source` wrote this, and nobody has changed it since."""
    return source == _signed(source.rpartition("\n\n# checksum ")[0])


def _signed(source: str) -> str:
    return f"{source}\n\n# checksum {zlib.crc32(source.encode()):08x}\n"
