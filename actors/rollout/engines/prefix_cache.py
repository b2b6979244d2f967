"""The keys and values of finished requests, for later prompts that begin the same way."""

from collections import deque

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import DynamicCache

from actors.rollout.engines.kv_cache import new_cache
from t2spo_ray.prompt import Prompt

MIN_PREFIX = 128
"""A shorter sequence takes less time to compute again than to keep and find."""


class PrefixCache:
    """The latest `size` sequences, each with its states: [layers, keys and values, heads, tokens, width]."""

    def __init__(self, size: int) -> None:
        self._kept: deque[tuple[Prompt, Tensor]] = deque(maxlen=size)

    def add(self, tokens: Prompt, cache: DynamicCache, row: int, columns: Tensor) -> None:
        """Keep a sequence, whose tokens are in these columns of a row of `cache`."""
        layers = [torch.stack([layer.keys[row], layer.values[row]]) for layer in cache.layers]
        self._kept.append((tokens, torch.stack(layers).index_select(3, columns)))

    def find(self, wanted: Prompt) -> Tensor | None:
        """The states of the longest known start of these tokens, unless that is shorter than `MIN_PREFIX`."""
        lengths = [wanted.shared_length(tokens) for tokens, _ in self._kept]
        length = max(lengths, default=0)
        return self._kept[lengths.index(length)][1][..., :length, :] if length >= MIN_PREFIX else None

    def clear(self) -> None:
        """Forget everything, as new weights require."""
        self._kept.clear()


def as_batch(prefixes: list[Tensor]) -> tuple[DynamicCache, Tensor]:
    """A cache with a row for each prefix, padded on the right, and the mask of its filled columns."""
    lengths = torch.tensor([each.shape[3] for each in prefixes], device=prefixes[0].device)
    cache = new_cache(["full_attention"] * len(prefixes[0]))
    width = int(lengths.max())
    padded = torch.stack([pad(each, (0, 0, 0, width - each.shape[3])) for each in prefixes], dim=2)
    for layer, (keys, values) in enumerate(padded):
        cache.update(keys, values, layer)
    return cache, (torch.arange(width, device=lengths.device) < lengths[:, None]).long()
