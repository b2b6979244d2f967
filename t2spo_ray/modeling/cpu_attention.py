"""Causal attention on a CPU, as plain matrix products over blocks of queries.

torch's fused kernel computes every score that a mask hides, and in bfloat16 it takes nearly three times as long.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

QUERY_BLOCK = 64
"""The scores of this many tokens stay in the processor's cache."""


@dataclass(frozen=True)
class Block:
    """Some consecutive queries, and the keys that the last of them sees. Their own keys are the last of those."""

    queries: slice
    keys: slice


def query_blocks(own: list[int], lengths: list[int]) -> Iterator[Block]:
    """The blocks for sequences that lie end to end, of which each has keys for all tokens and queries for its last."""
    query = 0
    first_key = 0
    for count, length in zip(own, lengths, strict=True):
        # Blocks end at round positions, since torch builds and keeps a bfloat16 kernel for each shape.
        ends = [end for end in range(QUERY_BLOCK, length, QUERY_BLOCK) if end > length - count]
        for start, end in pairwise([length - count, *ends, length]):
            yield Block(slice(query, query + end - start), slice(first_key, first_key + end))
            query += end - start
        first_key += length


def blockwise_attention(query: Tensor, key: Tensor, value: Tensor, blocks: list[Block], scale: float) -> Tensor:
    """Attention for the blocks' queries. All tensors are [tokens, heads, width]."""
    # Scores are rounded to the tensors' type. What all keys have in common changes no weight, but would cost digits.
    key = (key - key.detach().mean(0)) * scale
    grouped = query.unflatten(1, (key.shape[1], -1))
    by_key_head = (each.transpose(0, 1).contiguous() for each in (grouped, key, value))
    return _Attention.apply(*by_key_head, blocks).transpose(0, 1).flatten(1, 2).contiguous()


def _rows(grouped: Tensor, block: Block) -> Tensor:
    """A view of a block's part of [key heads, tokens, heads for each, width]. Heads that share keys ask as one."""
    return grouped[:, block.queries].flatten(1, 2)


def _seen(by_head: Tensor, block: Block) -> Tensor:
    """The keys or values that a block sees. A bfloat16 product would copy a mere view itself, and more slowly."""
    return by_head[:, block.keys].contiguous()


@cache
def _future(sharing: int, dtype: torch.dtype, size: int) -> Tensor:
    """What is added to the scores of a block's queries for their own keys, to hide the later ones."""
    return torch.full((size, size), -torch.inf, dtype=dtype).triu_(1).repeat_interleave(sharing, dim=0)


def _weights(query: Tensor, keys: Tensor, block: Block) -> Tensor:
    """A block's attention weights for the keys that it sees."""
    count = block.queries.stop - block.queries.start
    sharing = query.shape[2]
    scores = _rows(query, block) @ keys.mT
    scores[:, :, -count:].add_(_future(sharing, query.dtype, QUERY_BLOCK)[: count * sharing, :count])
    return scores.softmax(dim=-1)


class _Attention(torch.autograd.Function):
    """The weights are found again for the gradient, since keeping them would take quadratic space."""

    @staticmethod
    def forward(context: Any, query: Tensor, key: Tensor, value: Tensor, blocks: list[Block]) -> Tensor:
        attended = torch.empty_like(query)
        for block in blocks:
            _rows(attended, block).copy_(_weights(query, _seen(key, block), block) @ _seen(value, block))
        context.save_for_backward(query, key, value)
        context.blocks = blocks
        return attended

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        query, key, value = context.saved_tensors
        upstream = upstream.contiguous()
        for_query = torch.empty_like(query)
        for_key = torch.zeros_like(key, dtype=torch.float32)  # a sum over blocks would lose small terms in bfloat16
        for_value = torch.zeros_like(value, dtype=torch.float32)
        for block in context.blocks:
            keys = _seen(key, block)
            weights = _weights(query, keys, block)
            for_rows = _rows(upstream, block).contiguous()
            for_scores = torch._softmax_backward_data(for_rows @ _seen(value, block).mT, weights, -1, query.dtype)
            _rows(for_query, block).copy_(for_scores @ keys)
            for_key[:, block.keys].add_(for_scores.mT @ _rows(query, block))
            for_value[:, block.keys].add_(weights.mT @ for_rows)
        return for_query, for_key.to(key.dtype), for_value.to(value.dtype), None
