"""Runs a transformers model on many sequences as one, in which a prefix that they share is there once.

    sequences   a b c d      tokens      a b c d e x y      paths   0 1 2 3
                a b e        positions   0 1 2 3 2 0 1              0 1 4 .
                x y                                                 5 6 . .

Every layer but attention sees only `tokens`. Attention gathers each path, which makes it plain causal attention with
padding on the right, so the fastest kernel applies and no mask is built. A CPU gains nothing from one large call, so
there long paths go one by one, with no padding and with only their own tokens as queries.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, Cache, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from t2spo_ray.modeling.cpu_attention import Block, blockwise_attention, query_blocks
from t2spo_ray.prompt import Piece, Prompt, Tokens

ATTENTION = "t2spo_packed"
ARCHITECTURES = ("llama", "mistral", "qwen2", "qwen3")
"""Tokens meet only in plain attention in these. A recurrent layer would carry one sequence's state into the next."""
LONG_PATH = 160
"""From this many tokens on, a call of attention for each path costs a CPU less than it saves."""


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
    paths: Tensor  # [sequences that are no prefix of another, longest]: places in `tokens`
    owners: Tensor  # [tokens]: where each first is in the flattened paths
    path_of: Tensor  # [sequences]

    @classmethod
    def of(cls, sequences: Sequence[Prompt], device: torch.device) -> "Pack":
        """The pack of these sequences."""
        width = max(map(len, sequences))
        covers = covering(sequences)
        longest = sorted({*covers}, key=lambda index: sequences[index].key())
        paths = np.zeros((len(longest), width), np.int64)
        path_of = np.zeros(len(sequences), np.int64)
        tokens: list[Tokens] = []
        owners = []
        pieces = []
        previous = sequences[0][:0]
        count = 0
        for row, index in enumerate(longest):
            sequence = sequences[index]
            shared = sequence.shared_length(previous)
            own = np.arange(shared, len(sequence))
            paths[row, :shared] = paths[row - 1, :shared]
            paths[row, own] = own - shared + count
            path_of[index] = row
            tokens.append(sequence.ids[shared:])
            owners.append(own + row * width)
            pieces.append(Piece(sequence, shared, len(sequence), count))
            previous = sequence
            count += len(own)
        first = np.concatenate(owners)
        arrays = np.concatenate(tokens)[None], first[None] % width, paths, first, path_of[covers]
        tensors = [torch.tensor(array, dtype=torch.long, device=device) for array in arrays]
        return cls(pieces, *tensors)

    @cached_property
    def spans(self) -> tuple[list[Block], Tensor]:
        """The paths' own tokens as blocks of queries, and the paths end to end, without padding."""
        own = torch.bincount(self.owners // self.paths.shape[1])
        lengths = self.positions[0, own.cumsum(0) - 1] + 1
        places = self.paths[torch.arange(self.paths.shape[1]) < lengths[:, None]]
        return [*query_blocks(own.tolist(), lengths.tolist())], places

    @property
    def arguments(self) -> dict[str, Any]:
        """The model's inputs."""
        return {
            "input_ids": self.tokens,
            "position_ids": self.positions,
            "attention_mask": self.tokens.new_ones((1, 1, 1, 1), dtype=torch.bool),  # or transformers would build one
            "pack": self,
        }

    def after(self, known: int) -> tuple[dict[str, Any], list[Piece]]:
        """The model's inputs and their pieces, without some first tokens that all sequences share."""
        first, *others = self.pieces
        pieces = [replace(first, start=known), *(replace(each, place=each.place - known) for each in others)]
        return self.arguments | {"input_ids": self.tokens[:, known:], "position_ids": self.positions[:, known:]}, pieces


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
    pack_start: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """`pack_cache` gets each sequence's keys and values, padded on the right. `pack_start` has those of any tokens
    that `Pack.after` left out: [layers, keys and values, heads, tokens, width].
    """
    if pack is None and attention_mask is not None:
        return _grouped(query, key, value, attention_mask, options.get("scaling")), None
    if pack is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    query, key, value = (each[0].transpose(0, 1).to(value.dtype) for each in (query, key, value))
    known = pack.tokens.shape[1] - len(query)
    if pack_start is not None:
        known_key, known_value = pack_start[module.layer_idx].transpose(1, 2)
        key = torch.cat([known_key, key])
        value = torch.cat([known_value, value])
        query = nn.functional.pad(query, (0, 0, 0, 0, known, 0))
    if pack_cache is not None:
        pack_cache.update(*(_gathered(each, pack.paths[pack.path_of]) for each in (key, value)), module.layer_idx)
    if query.is_cpu and pack.paths.shape[1] >= LONG_PATH:
        blocks, places = pack.spans
        key, value = (each.index_select(0, places) for each in (key, value))
        return blockwise_attention(query, key, value, blocks, options["scaling"])[None, known:], None
    if query.dtype == torch.float32 and not query.is_cpu:
        # Before torch 2.14, the only float32 kernel for grouped-query attention builds the whole score matrix.
        key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for each in (key, value))
    query, key, value = (_gathered(each, pack.paths) for each in (query, key, value))
    attended = nn.functional.scaled_dot_product_attention(
        query, key, value, is_causal=True, scale=options.get("scaling"), enable_gqa=True
    )
    return attended.transpose(1, 2).flatten(0, 1).index_select(0, pack.owners[known:])[None], None


def _gathered(by_token: Tensor, paths: Tensor) -> Tensor:
    """[paths, heads, longest, width], from [tokens, heads, width]."""
    return by_token.index_select(0, paths.ravel()).unflatten(0, paths.shape).transpose(1, 2)


def _grouped(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None) -> Tensor:
    """Heads that share keys ask as one. Under a mask, transformers would copy the whole cache for each of them."""
    rows, heads, length, width = query.shape
    queries = query.reshape(rows, key.shape[1], -1, width)
    masks = mask if length == 1 else mask.repeat(1, 1, heads // key.shape[1], 1)
    attended = nn.functional.scaled_dot_product_attention(queries, key, value, masks, scale=scale)
    return attended.reshape(rows, heads, length, width).transpose(1, 2)


AttentionInterface.register(ATTENTION, _attend)
AttentionMaskInterface.register(ATTENTION, sdpa_mask)
