import numpy as np
import pytest
import torch

from t2spo_ray.errors import ConfigError
from t2spo_ray.modeling.policy import load_policy
from t2spo_ray.modeling.replies import parse_reply
from tests.helpers import lessons, play, small, warm


def test_a_warm_start_turns_a_policy_that_loses_into_one_that_wins(policy, tmp_path):
    warm(small("warmstart.steps=1", "warmstart.lr=1e-9"), tmp_path / "cold")
    config = small("rollout.tasks=16")
    cold, warmed = (np.mean([item.success for item in play(folder, config)]) for folder in (tmp_path / "cold", policy))
    assert warmed > cold + 0.15


def test_demonstrations_are_well_formed_seeded_and_from_training_tasks():
    config = small("rollout.constrained=false", "warmstart.episodes=20")
    taught = lessons(config)
    assert taught == lessons(config)
    assert len({lesson.task for lesson in taught}) == 20
    assert all(lesson.task.startswith("train/") for lesson in taught)
    assert not any(parse_reply(lesson.reply, think=True)[1] for lesson in taught)


def test_noise_is_played_but_only_mistakes_are_taught():
    taught = lessons(small("warmstart.noise=0.9", "warmstart.episodes=20"))
    assert any("inventory" in lesson.prompt for lesson in taught)
    assert not any("inventory" in lesson.reply for lesson in taught)
    assert any("inventory" in lesson.reply for lesson in lessons(small("warmstart.mistakes=0.5")))


def test_a_lora_warm_start_is_saved_merged(policy, tmp_path):
    config = small(f"model.name={policy}", "learner.lora.rank=2", "warmstart.steps=3", "warmstart.episodes=5")
    warm(config, tmp_path / "out")
    before, after = (load_policy(folder, "cpu").model for folder in (policy, tmp_path / "out"))
    assert torch.equal(before.embed_tokens.weight, after.embed_tokens.weight)
    assert not torch.equal(before.layers[0].mlp.up_proj.weight, after.layers[0].mlp.up_proj.weight)


def test_a_long_prompt_stops_the_warm_start(tmp_path):
    with pytest.raises(ConfigError, match=r"over rollout\.max_prompt_tokens=10"):
        warm(small("rollout.max_prompt_tokens=10"), tmp_path / "out")
    assert not list(tmp_path.iterdir())
