"""A KV cache in which tokens and rows come and go without a copy of all the others."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import DynamicCache, DynamicLayer, PreTrainedConfig
from transformers.cache_utils import LinearAttentionLayer, get_layer_types_and_kwargs

SPARE = 64
"""The tokens that can follow before a layer is copied again."""
SPARE_ROWS = 8
"""The rows that can join before it is."""


class GrowingLayer(DynamicLayer):
    """A layer whose `keys` and `values` are views of larger tensors: their first rows, and a range of columns."""

    _room: list[Tensor]
    """Those tensors, each [rows, heads, columns, width]."""
    _rows = _start = _end = 0

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
            self._room = [key_states[:, :, :0], value_states[:, :, :0]]
            self._rows = len(key_states)
        count = key_states.shape[2]
        self._reserve(after=count)
        self._end += count
        keys, values = self.keys, self.values = self._views()
        keys[:, :, -count:] = key_states
        values[:, :, -count:] = value_states
        return keys, values

    def join(self, other: "GrowingLayer") -> None:
        """Add the other's rows after these. All end at the last column, and the shorter ones start with zeros."""
        count = other._rows
        width = other.get_seq_length()
        before = max(0, width - self.get_seq_length())
        self._reserve(rows=count, before=before)
        self._rows += count
        self._start -= before
        self.keys, self.values = self._views()
        for ours, theirs in zip(self._views(), other._views(), strict=True):
            ours[:-count, :, :before] = ours[-count:, :, :-width] = 0  # a NaN left there would pass through a mask
            ours[-count:, :, -width:] = theirs

    def keep(self, rows: list[int], start: int) -> None:
        """Keep these rows in this order, from column `start` on. A row that stays in its place costs nothing."""
        self._start += start
        moved = {place: row for place, row in enumerate(rows) if place != row}
        for view in self._views() if moved else ():
            view[[*moved]] = view[[*moved.values()]]
        self._rows = len(rows)
        self.keys, self.values = self._views()

    def _views(self) -> tuple[Tensor, Tensor]:
        keys, values = (each[: self._rows, :, self._start : self._end] for each in self._room)
        return keys, values

    def _reserve(self, rows: int = 0, before: int = 0, after: int = 0) -> None:
        """Make room for more rows, and for more columns before and after the present ones."""
        free_rows = len(self._room[0]) - self._rows
        free_columns = self._room[0].shape[2] - self._end
        if rows > free_rows or before > self._start or after > free_columns:
            more_rows = rows + SPARE_ROWS if rows else min(free_rows, SPARE_ROWS)
            self._room = [pad(each, (0, 0, before, after + SPARE, 0, 0, 0, more_rows)) for each in self._views()]
            self._end += before - self._start
            self._start = before


class RecurrentLayer(LinearAttentionLayer):
    """The states of a recurrent layer. Each has a row for every sequence, and no columns."""

    def join(self, other: "RecurrentLayer") -> None:
        """Add the other's rows after these."""
        for ours, theirs in (self.conv_states, other.conv_states), (self.recurrent_states, other.recurrent_states):
            ours.update({at: torch.cat([state, theirs[at]]) for at, state in ours.items() if state is not None})

    def keep(self, rows: list[int], start: int) -> None:
        """Keep these rows in this order."""
        self.reorder_cache(torch.tensor(rows, dtype=torch.long))


LAYERS = {"full_attention": GrowingLayer, "sliding_attention": GrowingLayer, "linear_attention": RecurrentLayer}
"""By transformers' name for each kind of layer. A sliding window keeps all its keys, and is applied by the mask."""


def layer_kinds(shape: PreTrainedConfig) -> list[str]:
    """The kind of each layer of a model with this config."""
    return get_layer_types_and_kwargs(shape)[0]


def new_cache(kinds: list[str]) -> DynamicCache:
    """An empty cache for layers of these kinds."""
    cache = DynamicCache()
    cache.layers = [LAYERS[kind]() for kind in kinds]
    return cache
