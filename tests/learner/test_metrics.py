"""The learner's metrics, against their definitions."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from learner.loss import LOSSES, is_clipped
from t2spo_ray.config import AlgorithmConfig
from t2spo_ray.types import Advantages, Reply, ScoredBatch
from tests.families import write_model
from tests.helpers import Learner, episode, small

RATIOS = torch.tensor([[0.5, 1.0, 1.5, 4.0]] * 3)
ADVANTAGES = torch.tensor([[1.0], [-1.0], [0.0]])


@pytest.mark.parametrize(
    ("loss", "clipped"),
    [
        ("ppo", [[0, 0, 1, 1], [1, 0, 0, 1], [0, 0, 0, 0]]),
        ("gspo", [[1, 1, 1, 1], [0, 0, 0, 0], [0, 0, 0, 0]]),  # the ratios' geometric mean is 1.32
        ("cispo", [[0, 0, 1, 1], [0, 0, 1, 1], [0, 0, 0, 0]]),
    ],
)
def test_a_token_is_clipped_if_the_clip_changes_its_gradient(loss, clipped):
    def gradient(**clips):
        logprobs = RATIOS.log().requires_grad_()
        config = AlgorithmConfig(loss=loss, **clips)
        LOSSES[loss](logprobs, torch.zeros(3, 4), ADVANTAGES, mask, config).sum().backward()
        return logprobs.grad

    mask = torch.ones(3, 4, dtype=torch.bool)
    assert is_clipped(RATIOS.log(), ADVANTAGES, mask, AlgorithmConfig(loss=loss)).tolist() == clipped
    assert (gradient() != gradient(clip=0.99, clip_high=99, dual_clip=None)).tolist() == clipped


@pytest.mark.parametrize("minibatch", [1, 8])
def test_entropy_is_the_mean_over_all_tokens_also_of_skipped_steps(tmp_path, minibatch):
    """A choice among n tokens of equal logits has the entropy ln n, and so has the surprise of any one of them."""
    model = write_model("Qwen3", tmp_path)
    model.lm_head.weight.data.zero_()
    model.save_pretrained(tmp_path)
    settings = ["algorithm={name: grpo, kl: 0, entropy: 0}", f"learner={{minibatch: {minibatch}, lr: 1e-12}}"]
    learner = Learner(tmp_path, small(f"model.name={tmp_path}", "warmstart.steps=0", *settings))
    made = episode(3)
    replies = [
        Reply(np.ones(size, np.int32), np.zeros(size), [[*range(choices)]] * size)
        for size, choices in [(1, 2), (5, 4), (2, 8)]
    ]
    episodes = learner.resampled(
        [replace(made, steps=[s.changed(reply=r) for s, r in zip(made.steps, replies, strict=True)])]
    )
    found = learner.update(ScoredBatch(episodes, {}, Advantages(np.array([1.0, 0, 0]))))
    assert found["policy/entropy"] == pytest.approx((1 * np.log(2) + 5 * np.log(4) + 2 * np.log(8)) / 8)
    assert (found["policy/clip_share"], found["policy/skipped_steps"], found["policy/version"]) == (0, 0, 1)
