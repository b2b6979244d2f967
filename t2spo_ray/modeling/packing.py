"""Runs a transformers model on many sequences as one, in which a prefix that they share is there once.

    sequences   a b c d      tokens      a b c d e x y      paths   0 1 2 3
                a b e        positions   0 1 2 3 2 0 1              0 1 4 .
                x y                                                 5 6 . .

Every layer but attention sees only `tokens`. In attention, the tokens that a path adds attend to the whole path.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, Cache, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from t2spo_ray.modeling.attention import Spans, attention
from t2spo_ray.modeling.policy import indices
from t2spo_ray.prompt import NO_PROMPT, Piece, Prompt

ATTENTION = "t2spo_packed"
ARCHITECTURES = ("llama", "mistral", "qwen2", "qwen3")
"""Tokens meet only in plain attention in these. A recurrent layer would carry one sequence's state into the next."""


def can_pack(shape: Any) -> bool:
    """Whether a model with this transformers config can take packs."""
    return shape.model_type in ARCHITECTURES and not getattr(shape, "sliding_window", None)


def enable_packing(model: PreTrainedModel) -> bool:
    """Let the model take packs if its architecture allows, and return whether it does. Plain batches still work."""
    suits = can_pack(model.config)
    if suits:
        model.set_attn_implementation(ATTENTION)
    return suits


def covering(sequences: Sequence[Prompt]) -> list[int]:
    """For each sequence, the index of one that begins with it and is no prefix of another. It may be its own.

    A causal model's pass over that one includes its own, so a growing conversation costs one pass.
    """
    covers = [*range(len(sequences))]

    def cover_by_next(order: list[int]) -> None:
        for index, after in reversed([*pairwise(order)]):
            if sequences[after].starts_with(sequences[index]):
                covers[index] = covers[after]

    cover_by_next(covers)  # a conversation's turns come in order, and sorting would copy each of them
    cover_by_next(sorted({*covers}, key=lambda at: (sequences[at].key(), at)))
    return [covers[cover] for cover in covers]


@dataclass(frozen=True)
class Pack:
    """Several token sequences as one, with each shared prefix stored once."""

    pieces: list[Piece]  # what each path adds to `tokens`
    tokens: Tensor  # [1, tokens]
    positions: Tensor  # [1, tokens]
    paths: np.ndarray  # [sequences that are no prefix of another, longest]: places in `tokens`
    path_of: np.ndarray  # [sequences]
    keys: Tensor  # the paths end to end, without padding
    spans: Spans

    @classmethod
    def of(cls, sequences: Sequence[Prompt], device: torch.device) -> "Pack":
        """The pack of these sequences."""
        covers = covering(sequences)
        longest = sorted({*covers}, key=lambda index: sequences[index].key())
        paths = np.zeros((len(longest), max(map(len, sequences))), np.int64)
        path_of = np.zeros(len(sequences), np.int64)
        pieces = []
        previous = NO_PROMPT
        count = 0
        for row, index in enumerate(longest):
            sequence = sequences[index]
            shared = sequence.shared_length(previous)
            paths[row, :shared] = paths[row - 1, :shared]
            paths[row, shared : len(sequence)] = np.arange(count, count + len(sequence) - shared)
            path_of[index] = row
            pieces.append(Piece(sequence, shared, len(sequence), count))
            previous = sequence
            count += len(sequence) - shared
        tokens = np.concatenate([each.prompt.ids[each.start : each.end] for each in pieces])
        positions = np.concatenate([np.arange(each.start, each.end) for each in pieces])
        keys = np.concatenate([path[: each.end] for path, each in zip(paths, pieces, strict=True)])
        spans = Spans.of([each.end - each.start for each in pieces], [each.end for each in pieces], device)
        inputs = indices(tokens[None], device), indices(positions[None], device)
        return cls(pieces, *inputs, paths, path_of[covers], indices(keys, device), spans)

    @property
    def arguments(self) -> dict[str, Any]:
        """The model's inputs."""
        return {
            "input_ids": self.tokens,
            "position_ids": self.positions,
            "attention_mask": self.tokens.new_ones((1, 1, 1, 1), dtype=torch.bool),  # or transformers would build one
            "pack": self,
        }


# Compiled code sees one row of tokens, whose strides are the same in every pack. Those of gathered paths are not, and
# torch 2.13 can tie a compiled backward pass to the strides of its first call.
@torch.compiler.disable
def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    pack: Pack | None = None,
    pack_cache: Cache | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """`pack_cache` gets each sequence's keys and values, padded on the right."""
    if pack is None and attention_mask is not None:
        return _grouped(query, key, value, attention_mask, options.get("scaling")), None
    if pack is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    query, key, value = (each[0].transpose(0, 1).to(value.dtype) for each in (query, key, value))
    if pack_cache is not None:
        rows = indices(pack.paths[pack.path_of], key.device)
        pack_cache.update(key[rows].transpose(1, 2), value[rows].transpose(1, 2), module.layer_idx)
    key, value = (each.index_select(0, pack.keys) for each in (key, value))
    return attention(query.contiguous(), key, value, pack.spans, options["scaling"])[None], None


def _grouped(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None) -> Tensor:
    """Heads that share keys ask as one. Under a mask, transformers would copy the whole cache for each of them."""
    rows, heads, length, width = query.shape
    queries = query.reshape(rows, key.shape[1], -1, width)
    masks = mask if length == 1 else mask.repeat(1, 1, heads // key.shape[1], 1)
    attended = nn.functional.scaled_dot_product_attention(queries, key, value, masks, scale=scale)
    return attended.reshape(rows, heads, length, width).transpose(1, 2)


AttentionInterface.register(ATTENTION, _attend)
AttentionMaskInterface.register(ATTENTION, sdpa_mask)
