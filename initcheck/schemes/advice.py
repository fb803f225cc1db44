"""Which scheme suits which activation or layer, and why. Needs no torch."""

import math
from typing import Any, NamedTuple

from initcheck.errors import InitcheckError, nearest
from initcheck.schemes.names import spelling


class Advice(NamedTuple):
    rule: dict[str, Any]  # as in a spec's `init:`
    formula: str
    why: str
    pytorch: str
    bias: str = "0"
    norm: str = "none needed"
    deep: str = ""


_XAVIER = ({"scheme": "xavier"}, "Var(W) = 2 / (fan_in + fan_out)")
_HE = ({"scheme": "he"}, "Var(W) = 2 / fan_in")
_LECUN = ({"scheme": "lecun"}, "Var(W) = 1 / fan_in")
_XAVIER_LINE = "nn.init.xavier_normal_(layer.weight)"
_HE_LINE = 'nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")'
_LECUN_LINE = 'nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")'
_BEFORE = "BatchNorm before the activation, with gain 1 and shift 0"
_LAYER_NORM = "LayerNorm before the block, with gain 1 and shift 0"
_RELU = Advice(
    *_HE, "ReLU halves the mean square of its input; twice the variance restores it.", _HE_LINE, norm=_BEFORE,
    deep="He holds the scale at any depth, but past about 20 layers samples grow alike and learning slows. "
    "Add residual connections, or use the scheme `mirrored`.",
)  # fmt: skip
_SMOOTH = Advice(
    *_XAVIER, "Inside a normalized residual block the norm sets the scale, so the weights need no extra gain.",
    _XAVIER_LINE, norm=_LAYER_NORM,
    deep="With no norm, Xavier halves the signal at every layer and no fixed gain is stable. Start from He "
    "and calibrate on a batch, as `initcheck fix` does.",
)  # fmt: skip
ACTIVATIONS = {
    "relu": _RELU,
    "relu6": _RELU,
    "leaky_relu": _RELU,
    "prelu": _RELU,
    "rrelu": _RELU,
    "elu": Advice(
        *_HE, "ELU flattens negative inputs, much as ReLU drops them.", _HE_LINE,
        norm="LayerNorm or BatchNorm before the activation, with gain 1 and shift 0",
        deep="He grows the signal slowly, about 4x over 50 layers; std = 1.25 / sqrt(fan_in) holds it.",
    ),
    "selu": Advice(
        *_LECUN, "SELU pulls activations to mean 0 and variance 1, if the weights keep the variance.", _LECUN_LINE,
        norm="none: SELU normalizes itself. Use AlphaDropout for dropout",
        deep="Keep gain 1. PyTorch's calculate_gain('selu') of 3/4 gives up self-normalization.",
    ),
    "gelu": _SMOOTH,
    "silu": _SMOOTH,
    "mish": _SMOOTH,
    "hardswish": _SMOOTH,
    "tanh": Advice(
        *_XAVIER, "Tanh has slope 1 at zero, so weights that keep the variance keep it out of saturation.",
        _XAVIER_LINE, norm=_BEFORE,
        deep="Gain 1 lets the signal fade slowly; PyTorch's 5/3 holds it but makes gradients grow. "
        "Stay near 1, with orthogonal weights.",
    ),
    "sigmoid": Advice(
        *_XAVIER, "Small inputs keep the sigmoid on its steep part.", _XAVIER_LINE, norm=_BEFORE,
        deep="Its slope is at most 1/4, so past 3 layers Xavier loses the gradient. Use orthogonal weights at "
        "gain 4.2 with the scheme `centred_bias`.",
    ),
    "linear": Advice(*_LECUN, "With no activation, this keeps the variance as it is.", _LECUN_LINE),
}  # fmt: skip
_PER_GATE = "for gate in layer.weight_hh_l0.chunk({}): nn.init.orthogonal_(gate)"
_ORTHOGONAL = ({"match": "*weight_hh*", "scheme": "orthogonal"}, "W^T W = I, one gate at a time; Xavier for weight_ih")
_STEPS = "The recurrent matrix is applied at every step, so any gain other than 1 compounds."
LAYERS = {
    "lstm": Advice(
        *_ORTHOGONAL, _STEPS, _PER_GATE.format(4),
        "forget gate 1, or 2 for long memory, in one of the two bias vectors: {scheme: forget_bias}",
    ),
    "gru": Advice(
        *_ORTHOGONAL, _STEPS, _PER_GATE.format(3), "0, or update gate 1 for long memory: {scheme: forget_bias}"
    ),
    "rnn": Advice(
        *_ORTHOGONAL, f"{_STEPS} With ReLU, use the scheme `identity`.", "nn.init.orthogonal_(layer.weight_hh_l0)"
    ),
    "embedding": Advice(
        {"scheme": "embedding"}, "Var(W) = 1 / width",
        "A lookup sums nothing, so rows should have length about 1. PyTorch's N(0, 1) is far too large once the "
        "table is multiplied by sqrt(width) or tied to the head; tied, use std 0.02.",
        "nn.init.normal_(layer.weight, std=layer.embedding_dim ** -0.5)", "none",
    ),
    "norm": Advice(
        {"match": "*norm*.weight", "scheme": "ones"}, "gain = 1",
        "The norm then passes on a signal of unit size. Only the last norm of a residual branch may start at 0.",
        "nn.init.ones_(layer.weight)", norm="running mean 0 and variance 1",
    ),
    "attention": Advice(
        *_XAVIER, "With scores divided by sqrt(head width), the logits have std about 1. Draw a fused QKV in three "
        "parts; treat the output projection as the end of a residual branch.",
        "for part in layer.in_proj_weight.chunk(3): nn.init.xavier_normal_(part)", norm=_LAYER_NORM,
    ),
    "feed_forward": Advice(*_XAVIER, _SMOOTH.why, _XAVIER_LINE, norm=_LAYER_NORM),
    "residual": Advice(
        {"scheme": "residual", "std": 0.02}, "std(W) = 0.02 / sqrt(additions), for each branch's last layer",
        "A branch that keeps the scale doubles the stream's variance at every block.",
        "nn.init.normal_(layer.weight, std=0.02 / (2 * n_blocks) ** 0.5)",
        norm="or start the branch's last norm at gain 0",
    ),
    "head": Advice(
        {"scheme": "lecun", "gain": 0.5}, "Var(W) = 0.25 / fan_in, or less",
        "Small logits put the first loss at chance, ln(classes). Zero is fine too.",
        "nn.init.normal_(layer.weight, std=0.5 / layer.in_features ** 0.5)",
        "0, or the log of each class's frequency: {scheme: class_prior, prior: [...]}",
    ),
}  # fmt: skip
_OTHER_NAMES = {
    "swish": "silu", "celu": "elu", "none": "linear", "identity": "linear", "layernorm": "norm", "batchnorm": "norm",
    "rmsnorm": "norm", "groupnorm": "norm", "ffn": "feed_forward", "mlp": "feed_forward", "output": "head",
    "classifier": "head", "qkv": "attention", "multiheadattention": "attention",
}  # fmt: skip
DEFAULT_SLOPES = {"leaky_relu": 0.01, "prelu": 0.25, "rrelu": 0.23}


def look_up(name: str, table: dict[str, Advice], what: str) -> str:
    known = {spelling(key): key for key in table} | {k: v for k, v in _OTHER_NAMES.items() if v in table}
    if spelling(name) not in known:
        raise InitcheckError(f"unknown {what} {name!r}.{nearest(name, table)}")
    return known[spelling(name)]


def for_activation(name: str, slope: float | None = None) -> Advice:
    slope = DEFAULT_SLOPES.get(name) if slope is None else slope
    if not slope or name not in DEFAULT_SLOPES:
        return ACTIVATIONS[name]
    return _RELU._replace(
        rule={"scheme": "he", "slope": slope},
        formula=f"Var(W) = 2 / ((1 + {slope:g}^2) * fan_in)",
        pytorch=f'nn.init.kaiming_normal_(layer.weight, a={slope:g}, nonlinearity="leaky_relu")',
    )


def std_of(rule: dict[str, Any], fan_in: float, fan_out: float | None) -> float | None:
    """The std that a rule gives, where the fans decide it."""
    match rule["scheme"]:
        case "he":
            variance = 2 / ((1 + rule.get("slope", 0) ** 2) * fan_in)
        case "lecun" | "embedding":
            variance = 1 / fan_in
        case "xavier" if fan_out:
            variance = 2 / (fan_in + fan_out)
        case _:
            return None
    return rule.get("gain", 1) * math.sqrt(variance)
