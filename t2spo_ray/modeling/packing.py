"""Runs a transformers model on many sequences as one, in which a prefix that they share is there once.

    sequences   a b c d      tokens      a b c d e x y      paths   0 1 2 3
                a b e        positions   0 1 2 3 2 0 1              0 1 4 .
                x y                                                 5 6 . .

Every layer but attention sees only `tokens`. Attention gathers each path, which makes it plain causal attention with
padding on the right, so the fastest kernel applies and no mask is built.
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

from t2spo_ray.types import Tokens

ATTENTION = "t2spo_packed"
ARCHITECTURES = ("llama", "mistral", "qwen2", "qwen3")
"""Tokens meet only in plain attention in these, and nothing follows the output head."""


def enable_packing(model: PreTrainedModel) -> bool:
    """Let the model take packs if its architecture allows, and return whether it does. Plain batches still work."""
    if suits := model.config.model_type in ARCHITECTURES and not getattr(model.config, "sliding_window", None):
        model.set_attn_implementation(ATTENTION)
    return suits


def shared_length(one: Tokens, other: Tokens) -> int:
    """The length of the two sequences' common prefix."""
    length = min(len(one), len(other))
    differ = one[:length] != other[:length]
    return int(differ.argmax()) if differ.any() else length


def covering(sequences: Sequence[Tokens]) -> list[int]:
    """For each sequence, the index of one that begins with it and is no prefix of another. It may be its own.

    A causal model's pass over that one includes its own, so a growing conversation costs one pass.
    """
    covers, order = [*range(len(sequences))], sorted(range(len(sequences)), key=lambda at: sequences[at].tobytes())
    for index, after in reversed([*pairwise(order)]):
        if shared_length(sequences[index], sequences[after]) == len(sequences[index]):
            covers[index] = covers[after]
    return covers


@dataclass(frozen=True)
class Pack:
    """Several token sequences as one, with each shared prefix stored once."""

    tokens: Tensor  # [1, tokens]
    positions: Tensor  # [1, tokens]
    paths: Tensor  # [sequences that are no prefix of another, longest]: places in `tokens`
    owners: Tensor  # [tokens]: where each first is in the flattened paths
    path_of: Tensor  # [sequences]

    @classmethod
    def of(cls, sequences: Sequence[Tokens], device: torch.device) -> "Pack":
        """The pack of these sequences."""
        width, count = max(map(len, sequences)), 0
        paths, path_of = np.zeros((len(sequences), width), np.int64), np.zeros(len(sequences), np.int64)
        tokens: list[Tokens] = []
        owners, previous = [], sequences[0][:0]
        covers = covering(sequences)
        for row, index in enumerate(sorted({*covers}, key=lambda index: sequences[index].tobytes())):
            own = np.arange(shared := shared_length(previous, sequence := sequences[index]), len(sequence))
            paths[row, :shared], paths[row, own] = paths[row - 1, :shared], own - shared + count
            tokens.append(sequence[shared:])
            owners.append(own + row * width)
            previous, count, path_of[index] = sequence, count + len(own), row
        first = np.concatenate(owners)
        arrays = np.concatenate(tokens)[None], first[None] % width, paths[: len(tokens)], first, path_of[covers]
        return cls(*(torch.tensor(array, dtype=torch.long, device=device) for array in arrays))

    def run(self, model: nn.Module, sequence: Tensor, position: Tensor, cache: Cache | None = None) -> Tensor:
        """The head's output at these places. A cache gets every sequence's keys and values, padded on the right."""
        places, head = self.paths[self.path_of[sequence], position], model.get_output_embeddings()  # type: ignore[operator]
        # Not `logits_to_keep`: with several threads, its backward pass adds in a different order each time.
        with head.register_forward_pre_hook(lambda _, inputs: inputs[0].index_select(1, places), prepend=True):
            return model(
                input_ids=self.tokens,
                position_ids=self.positions,
                attention_mask=self.tokens.new_ones((1, 1, 1, 1), dtype=torch.bool),  # or transformers would build one
                use_cache=False,
                pack=self,
                pack_cache=cache,
            ).logits[0]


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
    if pack is None and attention_mask is not None:
        return _grouped(query, key, value, attention_mask, options.get("scaling")), None
    if pack is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    query, key, value = (
        each[0].transpose(0, 1).to(value.dtype).index_select(0, pack.paths.ravel()).unflatten(0, pack.paths.shape)
        for each in (query, key, value)
    )
    query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if pack_cache is not None:
        pack_cache.update(key[pack.path_of], value[pack.path_of], module.layer_idx)
    attended, _ = sdpa_attention_forward(module, query, key, value, None, **options)
    return attended.flatten(0, 1).index_select(0, pack.owners)[None], None


def _grouped(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None) -> Tensor:
    """Heads that share keys ask as one. Under a mask, transformers would copy the whole cache for each of them."""
    rows, heads, length, width = query.shape
    queries, masks = query.reshape(rows, key.shape[1], -1, width), mask.repeat(1, 1, heads // key.shape[1], 1)
    attended = nn.functional.scaled_dot_product_attention(queries, key, value, masks, scale=scale)
    return attended.reshape(rows, heads, length, width).transpose(1, 2)


AttentionInterface.register(ATTENTION, _attend)
AttentionMaskInterface.register(ATTENTION, sdpa_mask)
