"""How sharply attention is focused, also where a fused kernel never forms its probabilities."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from initcheck.probe.ops import argument

_QUERIES = 16  # the last ones: a causal mask hides the fewest keys from them
_SAMPLES = 4


def of_probabilities(probabilities: Tensor) -> tuple[Tensor, int]:
    """The mean top probability, and the number of keys."""
    rows = probabilities.detach()[..., -min(_QUERIES, math.ceil(probabilities.shape[-2] / 2)) :, :]
    return rows.amax(-1).float().nanmean(), probabilities.shape[-1]


def of_fused(args: tuple, kwargs: dict) -> tuple[Tensor, int]:
    """For `scaled_dot_product_attention`, over all keys whatever the mask."""
    query, key = argument(args, kwargs, 0, "query"), argument(args, kwargs, 1, "key")
    query, key = query.detach()[:_SAMPLES, ..., -_QUERIES:, :], key.detach()[:_SAMPLES]
    if kwargs.get("enable_gqa"):
        query = query[..., :: query.shape[-3] // key.shape[-3], :, :]
    return _focus(query, key, kwargs.get("scale"))


@torch.no_grad()
def of_multi_head(args: tuple, kwargs: dict) -> tuple[Tensor, int]:
    """For `multi_head_attention_forward`, which takes (positions, samples, features)."""
    query, key, _, width, heads, packed, bias = args[:7]
    if kwargs.get("use_separate_proj_weight"):
        to_query, to_key = kwargs["q_proj_weight"], kwargs["k_proj_weight"]
    else:
        to_query, to_key, _ = packed.chunk(3)
    query_bias, key_bias, _ = (None,) * 3 if bias is None else bias.chunk(3)

    def by_head(tokens: Tensor, weight: Tensor, shift: Tensor | None) -> Tensor:
        some = tokens.reshape(len(tokens), -1, tokens.shape[-1])[:, : max(1, 64 // len(key))]
        return F.linear(some, weight, shift).view(len(tokens), -1, width // heads).transpose(0, 1)

    return _focus(by_head(query[-_QUERIES:], to_query, query_bias), by_head(key, to_key, key_bias), None)


def _focus(query: Tensor, key: Tensor, scale: float | None) -> tuple[Tensor, int]:
    scores = (query.float() @ key.float().mT).float() * (scale or query.shape[-1] ** -0.5)
    return scores.softmax(-1).amax(-1).mean(), key.shape[-2]
