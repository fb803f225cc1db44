"""The schemes' names, and the other names that people know them by."""

import re

from initcheck.errors import nearest

SCHEMES = (
    "zeros", "ones", "constant", "normal", "uniform", "truncated_normal", "lecun", "xavier", "he", "orthogonal",
    "identity", "residual", "sparse", "embedding", "unit_norm", "forget_bias", "class_prior", "mirrored",
    "delta_orthogonal", "centred_bias",
)  # fmt: skip
_OTHER_NAMES = {
    "kaiming": "he", "glorot": "xavier", "zero": "zeros", "gaussian": "normal", "trunc_normal": "truncated_normal",
    "eye": "identity", "dirac": "identity", "depth_scaled": "residual", "centered_bias": "centred_bias",
}  # fmt: skip


def spelling(name: str) -> str:
    """Case, dashes and underscores do not matter in the names of layers, schemes and activations."""
    return re.sub(r"[-_ ]", "", name).lower()


def parse_scheme(name: str) -> dict[str, str]:
    """`kaiming_uniform_` is `{"scheme": "he", "distribution": "uniform"}`."""
    known = {spelling(other): scheme for other, scheme in [*zip(SCHEMES, SCHEMES, strict=True), *_OTHER_NAMES.items()]}
    plain = spelling(name)
    if plain in known:
        return {"scheme": known[plain]}
    for distribution in ("normal", "uniform"):
        if (stem := plain.removesuffix(distribution)) in known:
            return {"scheme": known[stem], "distribution": distribution}
    raise ValueError(f"unknown scheme {name!r}.{nearest(name, [*SCHEMES, *_OTHER_NAMES])}")
