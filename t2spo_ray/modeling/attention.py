"""Causal attention for sequences that lie end to end, with no padding.

Each sequence has keys for all its tokens, and queries only for its last ones: those that it shares with no other.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention

from t2spo_ray.modeling.cpu_attention import blockwise_attention, query_blocks
from t2spo_ray.modeling.policy import indices

LONG_PATH = 160
"""From this many tokens on, a CPU is faster with `blockwise_attention` than with torch's kernel."""


@dataclass(frozen=True)
class Spans:
    """The number of queries and of keys in each sequence."""

    queries: list[int]
    keys: list[int]
    starts: tuple[Tensor, Tensor]
    """The running totals of both from 0, on the device."""

    @classmethod
    def of(cls, queries: list[int], keys: list[int], device: torch.device) -> "Spans":
        """The spans with these counts."""
        first, second = (indices(np.cumsum([0, *each]), device).int() for each in (queries, keys))
        return cls(queries, keys, (first, second))


def attention(query: Tensor, key: Tensor, value: Tensor, spans: Spans, scale: float) -> Tensor:
    """Each query's attention over its sequence's keys, up to its own. All tensors are [tokens, heads, width]."""
    if has_flash_kernel(query, key, value):
        # With fewer queries than keys, FlashAttention aligns the last query with the last key.
        longest = max(spans.queries), max(spans.keys)
        return varlen_attn(  # type: ignore[return-value]
            query, key, value, *spans.starts, *longest, scale=scale, window_size=(-1, 0), enable_gqa=True
        )
    if query.is_cpu and max(spans.keys) >= LONG_PATH:
        return blockwise_attention(query, key, value, [*query_blocks(spans.queries, spans.keys)], scale)
    # A GPU's float32 kernel needs a key head for each query head.
    key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for each in (key, value))
    queries = _as_batch(query).split(spans.queries, dim=2)
    keys, values = (_as_batch(each).split(spans.keys, dim=2) for each in (key, value))
    return torch.cat([_one_sequence(*each, scale) for each in zip(queries, keys, values, strict=True)])


def has_flash_kernel(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Whether FlashAttention takes these tensors, which needs a GPU from Ampere on and a 16-bit type."""
    call = SDPAParams(*map(_as_batch, (query, key, value)), None, 0.0, False, True)  # type: ignore[call-arg, arg-type]
    return query.shape[2] % 8 == 0 and can_use_flash_attention(call)


def _one_sequence(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    own, length = query.shape[2], key.shape[2]
    seen = key.new_ones((own, length), dtype=torch.bool).tril_(length - own) if own < length else None
    return scaled_dot_product_attention(query, key, value, seen, is_causal=seen is None, scale=scale)[0].transpose(0, 1)


def _as_batch(by_token: Tensor) -> Tensor:
    """[1, heads, tokens, width]"""
    return by_token.transpose(0, 1)[None]
