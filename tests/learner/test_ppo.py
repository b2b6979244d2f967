"""PPO's critic and turn ratio, and the correction for episodes that older weights played."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from learner.loss import value_loss
from learner.update import PreparedBatch
from t2spo_ray.types import Batch, Estimates
from tests.helpers import Learner, play, rows, small, steps
from tests.learner.test_update import flat, noise

PPO = ["algorithm.name=t2spo-ppo", "algorithm.ppo.critic_lr=3e-3", "algorithm.entropy=0"]


@pytest.fixture(scope="module")
def episodes(policy):
    return play(policy, small(*PPO, "rollout.tasks=6"))


def shifted(logprobs, ratios):
    """Log-probabilities that make each turn's ratio this, spread evenly over its tokens."""
    return [each - np.log(ratio) / len(each) for each, ratio in zip(logprobs, ratios, strict=True)]


def test_a_turn_has_one_ratio(policy, played):
    """1.1 x 2; 1.5 x 2, clipped to 1.2 though no token's own ratio is; 0.5 x -1, clipped to 0.8."""
    learner, three = Learner(policy, small(*PPO)), rows(played)[:3]
    old = shifted(learner.logprobs(three), [1.1, 1.5, 0.5])
    batch = PreparedBatch(three, np.array([2.0, 2, -1]), old, None, old)
    report = learner.accumulate(batch, range(3))
    assert (report["loss"], report["clip_share"]) == pytest.approx((-(2.2 + 2.4 - 0.8) / 3, 2 / 3), abs=1e-5)


def test_the_importance_weight_is_truncated(policy, played):
    learner, two = Learner(policy, small(*PPO)), rows(played)[:2]
    old = learner.logprobs(two)
    report = learner.accumulate(PreparedBatch(two, np.ones(2), old, None, shifted(old, [0.5, 9])), range(2))
    assert report["loss"] == pytest.approx(-(0.5 + 2) / 2, abs=1e-5)


@pytest.mark.parametrize("old", ["learner", "sampler", "auto"])
def test_stale_episodes_are_weighted_and_not_clipped_within_the_bound_and_refused_past_it(policy, played, old):
    settings = f"learner={{minibatch: 999, lr: 3e-3, old_logprobs: {old}}}"
    learner = Learner(policy, small("rollout.staleness=1", "algorithm.entropy=0", settings))
    lost, ones = [replace(each, ending="failure", score=0) for each in played], np.ones(len(steps(played)))
    learner.train(lost, noise(len(ones)))
    sampled = np.concatenate([step.reply.logprobs for step in steps(played)])
    weights = np.exp(torch.cat(learner.logprobs(rows(played))).numpy() - sampled)
    metrics = learner.train(lost, ones)
    assert weights.max() > 2
    assert metrics["policy/clip_share"] == 0
    assert (metrics["system/staleness"], metrics["policy/loss"]) == pytest.approx(
        (1, -weights.clip(max=2).mean()), 1e-4
    )
    with pytest.raises(RuntimeError, match="2 rounds old reached"):
        learner.train(lost, ones)


def test_the_value_loss_by_hand():
    values, old, targets = torch.tensor([[1.2, 3.0, -1.0], [1.0, 1.0, 1.0], [2.0, 3.0, 2.0]])
    assert value_loss(values, old, targets, 0.5).tolist() == pytest.approx([0.32, 1.125, 4.5])


def test_only_a_cut_off_keeps_the_state_after_it(episodes):
    assert {(each.ending, bool(each.cut_off)) for each in episodes} == {("success", False), ("truncated", True)}
    assert all(each.cut_off.state[-1] == each.final_observation for each in episodes if each.cut_off)


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["learner.lora.rank=4"], ["model.packing=false"]], ids=str)
def test_the_critic_learns_and_is_restored(policy, episodes, tmp_path, options):
    steady, restored = (Learner(policy, small(*PPO, *options)) for _ in range(2))
    credit = np.zeros(len(steps(episodes)))
    for _ in range(8):
        steady.train(steady.resampled(episodes), credit)
    values = steady.critic.values([step.whole_prompt for step in steps(episodes)])
    won = np.array([each.success for each in episodes for _ in each.steps])
    assert values[won].mean() > values[~won].mean() + 0.05
    steady.save(tmp_path)
    restored.restore(tmp_path, 8)
    assert restored.train(steady.resampled(episodes), credit) == steady.train(steady.resampled(episodes), credit)
    assert torch.equal(flat(restored), flat(steady))


def test_the_entropy_and_kl_terms_are_sums_over_a_turn_as_its_log_ratio_is(policy, played):
    learner = Learner(policy, small("algorithm.name=ppo", "algorithm.entropy=0.5", "algorithm.kl=2"))
    batch = learner.prepare(turns := rows(played[:2]), np.zeros(len(turns)))
    report = learner.accumulate(replace(batch, reference=[each - 0.3 for each in batch.reference]), range(len(turns)))
    length = np.mean([len(row.reply) for row in turns])
    assert report["kl"] > 0.01
    assert report["loss"] == pytest.approx(length * (2 * report["kl"] - 0.5 * report["entropy"]), rel=1e-4)


def test_the_bootstrap_value_is_that_of_the_state_after_the_cut_off(policy, episodes):
    learner = Learner(policy, small(*PPO))
    learner.train(episodes, np.zeros(len(steps(episodes))))  # an untrained critic gives every state one value
    batch = Batch(episodes, Estimates.none(episodes), learner.read(episodes))
    cut = [each for each in episodes if each.cut_off]
    after = learner.critic.values([each.cut_off.prompt for each in cut])
    assert batch.bootstrap_values == pytest.approx(after, abs=1e-5)
    assert batch.values == pytest.approx(learner.critic.values([row.prompt for row in rows(episodes)]), abs=1e-5)
    assert after != pytest.approx(learner.critic.values([each.steps[-1].whole_prompt for each in cut]), abs=1e-4)
