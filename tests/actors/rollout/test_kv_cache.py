"""The transformers engine's KV cache, against plain tensors."""

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import pad

from actors.rollout.engines.kv_cache import SPARE, SPARE_ROWS, GrowingLayer


def layer_of(states):
    layer = GrowingLayer()
    layer.update(*states)
    return layer


def states(rows, tokens):
    return torch.randn(2, rows, 2, tokens, 3)


@given(st.data(), st.lists(st.sampled_from(["update", "join", "keep"]), max_size=12))
def test_a_layer_holds_what_plain_copies_would(data, changes):
    torch.manual_seed(0)
    layer = layer_of(plain := states(3, 20))
    for change in changes:
        rows, width, tokens = plain.shape[1], plain.shape[3], data.draw(st.integers(1, 2 * SPARE))
        if change == "update":
            layer.update(*(new := states(rows, tokens)))
            plain = torch.cat([plain, new], dim=3)
        elif change == "join":
            layer.join(layer_of(new := states(data.draw(st.integers(1, 2 * SPARE_ROWS)), tokens)))
            plain = torch.cat([pad(each, (0, 0, max(width, tokens) - each.shape[3], 0)) for each in (plain, new)], 1)
        else:
            layer.keep(kept := data.draw(st.lists(st.integers(0, rows - 1), min_size=1, unique=True)), tokens % width)
            plain = plain[:, kept, :, tokens % width :]
        assert torch.equal(torch.stack([layer.keys, layer.values]), plain)


def test_a_busy_layer_is_seldom_copied():
    layer, views = layer_of(states(16, 100)), []
    for _ in range(SPARE):
        layer.keep([15, *range(1, 15)], 1)
        layer.join(layer_of(states(1, 50)))
        views.append(layer.update(*states(16, 1))[0])
    assert len({each.untyped_storage().data_ptr() for each in views}) == 1
