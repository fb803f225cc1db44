"""What `suggest --activation` and `suggest --layer` print."""

import math
from typing import Any

from rich.text import Text

from initcheck.errors import InitcheckError
from initcheck.report.lines import labelled
from initcheck.schemes import advice
from initcheck.spec import yaml_text


def suggestion(
    activation: str | None, layer: str | None, fan_in: int | None, fan_out: int | None, slope: float | None
) -> dict[str, Any]:
    name = advice.look_up(activation, advice.ACTIVATIONS, "activation") if activation else None
    kind = advice.look_up(layer, advice.LAYERS, "layer") if layer else None
    found = advice.LAYERS[kind] if kind else advice.for_activation(str(name), slope)
    if name and kind == "feed_forward":  # its first layer follows the activation
        found = advice.for_activation(name, slope)
    if slope is not None and name not in advice.DEFAULT_SLOPES:
        raise InitcheckError("--slope goes with --activation leaky_relu or prelu")
    if fan_out and not fan_in:
        raise InitcheckError("--fan-out goes with --fan-in")
    if fan_in and not fan_out and found.rule["scheme"] == "xavier":
        raise InitcheckError("Xavier needs --fan-out as well as --fan-in")
    std = advice.std_of(found.rule, fan_in, fan_out) if fan_in else None
    rule = found.rule["scheme"] if len(found.rule) == 1 else found.rule
    return {
        "activation": name,
        "layer": kind,
        "scheme": found.rule["scheme"],
        "formula": found.formula,
        "fan_in": fan_in,
        "fan_out": fan_out,
        "std": std,
        "bound": std and math.sqrt(3) * std,
        "why": found.why,
        "bias": found.bias,
        "norm": found.norm,
        "deep": found.deep or None,
        "pytorch": found.pytorch,
        "init": f"init: {yaml_text.inline(rule)}",
    }


def suggestion_lines(data: dict[str, Any]) -> list[Text]:
    titles = {"he": "He (Kaiming)", "xavier": "Xavier (Glorot)", "lecun": "LeCun"}
    numbers = data["std"] and f"normal with std {data['std']:.4g}, or uniform within +-{data['bound']:.4g}"
    rows = {
        "formula": data["formula"],
        "numbers": numbers,
        "why": data["why"],
        "bias": data["bias"],
        "norm": data["norm"],
        "if deep": data["deep"],
    }
    lines = [
        Text(f"{data['layer'] or data['activation']}: {titles.get(data['scheme'], data['scheme'])}", "bold"),
        Text(),
    ]
    lines += [line for label, text in rows.items() if text for line in labelled(label, text, width=9)]
    for heading, code in (("PyTorch", data["pytorch"]), ("spec", data["init"])):
        lines += [Text(), Text(f"  {heading}", "dim"), Text(f"    {code}", "green")]
    return lines
