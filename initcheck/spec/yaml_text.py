"""Reading YAML safely and within limits, and finding the line of any value."""

import re
from collections.abc import Iterable
from typing import Any

import yaml

from initcheck.errors import InitcheckError

MAX_BYTES = 2**20
MAX_DEPTH = 64
MAX_VALUES = 200_000  # with aliases expanded
_NUMBER = re.compile(r"^[-+]?((\d[\d_]*\.?\d*|\.\d+)[eE][-+]?\d+|\.\d+)$")


class _Loader(yaml.CSafeLoader):
    def construct_decimal(self, node: yaml.ScalarNode) -> int:
        return int(node.value) if node.value.isdigit() else self.construct_yaml_int(node)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


# YAML 1.1 reads 1e-3 and -.5 as text, and 010 as eight.
for _class in (_Loader, _Dumper):
    _class.add_implicit_resolver("tag:yaml.org,2002:float", _NUMBER, list("-+0123456789."))
_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_decimal)


def parse(text: bytes | str) -> tuple[Any, yaml.Node | None]:
    """The data, and its nodes for `line_of`."""
    if len(text) > MAX_BYTES:
        raise InitcheckError(f"the spec is larger than {MAX_BYTES // 2**20} MiB")
    try:
        _check_size(yaml.parse(text, _Loader))
        loader = _Loader(text)
        if (root := loader.get_single_node()) is None:
            return None, None
        _check_keys(root)
        return loader.construct_document(root), root
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        began = error.context_mark.line + 1 if error.context_mark else 0
        context = f" ({error.context}, from line {began})" if error.context and began else ""
        hint = ". Put a glob that starts with * in quotes" if "alias" in context else ""
        raise InitcheckError(
            f"line {mark.line + 1 if mark else 1}: bad YAML: {error.problem}{context}{hint}"
        ) from error
    except (yaml.YAMLError, ValueError) as error:
        raise InitcheckError(f"bad YAML: {str(error).splitlines()[0]}") from error


def dump(data: Any) -> str:
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, default_flow_style=None, width=110, allow_unicode=True)


def inline(data: Any) -> str:
    return yaml.dump([data], Dumper=_Dumper, sort_keys=False, default_flow_style=True, width=10**6).strip()[1:-1]


def line_of(root: yaml.Node | None, path: Iterable[str | int]) -> int | None:
    """The line of the value at `path`, or of the nearest value around it."""
    node, line = root, None
    for part in path:
        if isinstance(node, yaml.MappingNode):
            for key, value in node.value:
                if key.value == part:
                    node, line = value, key.start_mark.line + 1
        elif isinstance(node, yaml.SequenceNode) and isinstance(part, int) and part < len(node.value):
            node = node.value[part]
            line = node.start_mark.line + 1
    return line


def _check_size(events: Iterable[yaml.Event]) -> None:
    """Counts what aliases would expand to, without expanding them."""
    anchors: dict[str | None, tuple[int, int]] = {}  # values, depth
    opened: list[tuple[str | None, int]] = []
    deepest = [0]
    values = 0
    for event in events:
        line = event.start_mark.line + 1 if event.start_mark else 1
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                raise InitcheckError(f"line {line}: *{event.anchor} is no finished anchor. Put a glob in quotes.")
            values += anchors[event.anchor][0]
            deepest[-1] = max(deepest[-1], anchors[event.anchor][1])
        elif isinstance(event, yaml.ScalarEvent):
            anchors[event.anchor] = (1, 0)
            values += 1
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values))
            deepest.append(0)
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            (anchor, before), depth = opened.pop(), deepest.pop() + 1
            anchors[anchor] = (values - before, depth)
            deepest[-1] = max(deepest[-1], depth)
        if len(opened) + deepest[-1] > MAX_DEPTH:
            raise InitcheckError(f"line {line}: the spec is nested more than {MAX_DEPTH} deep")
        if values > MAX_VALUES:
            raise InitcheckError(f"line {line}: the spec has more than {MAX_VALUES:,} values, counting aliases")


def _check_keys(node: yaml.Node) -> None:
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _check_keys(item)
    elif isinstance(node, yaml.MappingNode):
        lines: dict[str, int] = {}
        for key, value in node.value:
            name, line = str(key.value), key.start_mark.line + 1
            if name in lines:
                raise InitcheckError(f"line {line}: the key {name!r} is repeated; it is also on line {lines[name]}")
            lines[name] = line
            _check_keys(value)
