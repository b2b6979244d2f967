"""The counts behind `python -m benchmarks.estimate`."""

import numpy as np
import pytest
import torch
from transformers import Qwen2ForCausalLM

from benchmarks.estimate import phases
from benchmarks.estimate.h100 import Engine, Model, Stream
from t2spo_ray.config.loading import load_config
from tests.helpers import episode, row_of


@pytest.mark.parametrize("recipe", ["alfworld-1.5b", "alfworld-7b"])
def test_the_parameters_are_those_of_the_real_shape(recipe):
    model = Model.of(load_config(recipe))
    with torch.device("meta"):
        assert model.parameters == pytest.approx(Qwen2ForCausalLM(model.shape).num_parameters(), rel=1e-3)


def test_an_engine_computes_a_known_prefix_once():
    engine, seconds = Engine(Model.of(load_config("alfworld-1.5b")), 8192), []
    for last in (1, 2):
        engine.waiting.append(Stream(last, [*range(4000), last], 1))
        before = engine.clock
        assert [stream.name for stream in engine.step()] == [last] and not engine.running
        seconds.append(engine.clock - before)
    assert seconds[1] < seconds[0] / 5


def test_the_recipes_evaluation_is_one_wave():
    games = [episode(5, group=group) for group in range(140)]
    one, two = (load_config("alfworld-1.5b", options) for options in ([], ["rollout.concurrency=128"]))
    assert phases.rollout(games, two, 0).seconds > 1.5 * phases.rollout(games, one, 0).seconds


def test_a_shared_prefix_counts_once():
    work = phases._work([[row_of(np.array([1, 2, 3, own], np.int32), np.array([7, 8], np.int32)) for own in (4, 5)]])
    assert (work.tokens, work.pairs) == (3 + 2 * 2, (1 + 2 + 3) + 2 * (4 + 5))
