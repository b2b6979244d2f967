"""Two prompts share a prefix only as far as both their ids and their images agree, wherever prefixes are shared."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from actors.rollout.engines.kv_cache import new_cache
from actors.rollout.engines.prefix_cache import MIN_PREFIX, PrefixCache
from learner.batching import Row
from t2spo_ray.modeling.packing import Pack, covering
from t2spo_ray.pictures import Picture
from t2spo_ray.prompt import NO_PROMPT, ImageSpan, Prompt
from tests.helpers import episode

PLACEHOLDER = 9
PIECES = st.lists(st.sampled_from([1, 2, PLACEHOLDER, "cat", "dog"]), max_size=6)


def prompt(*pieces):
    """A number is a token, and a text is an image of three tokens."""
    image = np.full(3, PLACEHOLDER, np.int32)
    parts = [
        Prompt(image, (ImageSpan(0, 3, Picture.stored(each.encode())),)) if isinstance(each, str) else np.array([each])
        for each in pieces
    ]
    return Prompt.joined(NO_PROMPT, *parts)


def same(one, other):
    return (one.ids.tolist(), one.images) == (other.ids.tolist(), other.images)


@given(PIECES, PIECES, PIECES)
def test_the_shared_prefix_is_the_longest_run_of_equal_pieces(start, one, other):
    one, other = start + one, start + other
    count = next((at for at, pair in enumerate(zip(one, other, strict=False)) if pair[0] != pair[1]), None)
    common = prompt(*one[: min(len(one), len(other)) if count is None else count])
    assert prompt(*one).shared_length(prompt(*other)) == len(common)
    assert prompt(*one).starts_with(prompt(*other)) == (one[: len(other)] == other)
    assert (prompt(*one).key() == prompt(*other).key()) == (one == other)


@given(st.lists(PIECES, min_size=1, max_size=5))
def test_a_step_that_keeps_only_what_it_adds_gives_its_whole_prompt_back(turns):
    steps = []
    for pieces in turns:
        steps.append(episode(1).steps[0].changed(prompt=prompt(1, *pieces)).after(steps).changed(reward=1.0))
    for step, row, pieces in zip(steps, Row.of_steps(steps), turns, strict=True):
        assert same(step.whole_prompt, prompt(1, *pieces)) and same(row.prompt, prompt(1, *pieces))


def test_equal_ids_with_another_image_are_neither_packed_nor_cached_together():
    cat, dog = prompt(1, "cat", 2), prompt(1, "dog", 2)
    assert cat.ids.tolist() == dog.ids.tolist()
    assert covering([cat, dog, cat[:4]]) == [0, 1, 0]
    assert Pack.of([cat, dog, cat], torch.device("cpu")).tokens.shape == (1, 1 + 4 + 4)

    cache, prefixes = new_cache(["full_attention"]), PrefixCache(2)
    cat, dog = (prompt(*[1] * MIN_PREFIX, animal, 2) for animal in ("cat", "dog"))
    cache.update(*torch.zeros((2, 1, 1, len(cat), 2)), 0)
    prefixes.add(cat, cache, 0, torch.arange(len(cat)))
    assert [prefixes.find(each).shape[3] for each in (cat, dog)] == [MIN_PREFIX + 4, MIN_PREFIX]
