from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from learner.loss import importance, load_loss
from t2spo_ray.errors import ConfigError
from tests.helpers import Learner, play, rows, small, steps
from tests.learner.test_update import disturb, flat, gradient, noise

PLAIN = ["rollout.constrained=false", "rollout.tasks=1", "algorithm.entropy=0"]
IN_TRL = {
    "algorithm.loss=ppo": {"loss_type": "bnpo", "delta": 3.0},
    "algorithm.clip_high=0.28 algorithm.dual_clip=null": {"loss_type": "dapo", "epsilon_high": 0.28},
    "algorithm.loss=gspo algorithm.loss_mean=steps algorithm.clip=0.03 algorithm.clip_high=0.04": {
        "loss_type": "grpo",
        "importance_sampling_level": "sequence",
        "epsilon": 0.03,
        "epsilon_high": 0.04,
        "delta": 3.0,
    },
    "algorithm.loss=cispo algorithm.clip_high=0.5": {"loss_type": "cispo", "epsilon_high": 1.5},
}


def padded(arrays, side="right"):
    return pad_sequence([torch.as_tensor(each) for each in arrays], batch_first=True, padding_side=side)


@pytest.mark.slow
@pytest.mark.parametrize("engine_gap", [0, 0.5])
@pytest.mark.parametrize("options", IN_TRL)
def test_a_loss_and_its_gradient_are_trls(policy, tmp_path, options, engine_gap):
    trl = pytest.importorskip("trl", reason="TRL is not installed")
    from datasets import Dataset

    config = small(*PLAIN, *options.split())
    ours = Learner(policy, config)
    turns = rows(play(policy, config))
    batch = ours.prepare(turns, noise(len(turns)))
    torch.manual_seed(0)
    batch = replace(batch, sampled=[old + engine_gap * torch.randn_like(old) for old in batch.old])
    if config.algorithm.loss_mean == "steps":
        batch = replace(batch, token_weight=1 / batch.lengths)
    disturb(ours.policy.parameters)
    report = ours.accumulate(batch, range(len(turns)))
    assert 0.01 < report["clip_share"] < 0.98

    settings = trl.GRPOConfig(
        tmp_path,
        use_cpu=True,
        bf16=False,
        report_to="none",
        gradient_checkpointing=False,
        vllm_importance_sampling_mode="token_truncate",
        vllm_importance_sampling_clip_max=config.algorithm.importance_cap,
        **IN_TRL[options],
    )
    theirs = trl.GRPOTrainer(str(policy), lambda **_: [], settings, Dataset.from_dict({"prompt": ["a"]}))
    theirs.model.load_state_dict(ours.policy.model.state_dict())
    theirs.model.eval()
    theirs.use_vllm = True  # from here on, that only turns the importance weights on
    inputs = {
        "prompt_ids": padded([row.prompt.ids for row in turns], "left").long(),
        "prompt_mask": padded([np.ones(len(row.prompt), int) for row in turns], "left"),
        "completion_ids": padded([row.reply for row in turns]).long(),
        "completion_mask": padded([np.ones(len(row.reply), int) for row in turns]),
        "advantages": torch.tensor(batch.advantage).float(),
        "old_per_token_logps": padded(batch.old),
        "sampling_per_token_logps": padded(batch.sampled),
        "num_items_in_batch": torch.tensor(float(batch.lengths.sum())),
    }
    loss = theirs._compute_loss(theirs.model, inputs)
    loss.backward()
    assert report["loss"] == pytest.approx(loss.item(), abs=1e-4)
    expected = gradient(theirs.model.parameters())
    assert (gradient(ours.policy.parameters) - expected).norm() < 1e-3 * expected.norm()


def test_rounding_gets_no_importance_weight_and_a_real_gap_gets_a_capped_one():
    gaps = torch.tensor([3e-5, -3e-5, 0.1, -2, 5])
    weights = importance(gaps, torch.zeros(5), cap=2)
    assert weights[:2].tolist() == [1, 1]
    assert weights[2:].tolist() == pytest.approx([np.exp(0.1), np.exp(-2), 2])


def test_an_engines_gap_weighs_an_update_that_is_on_policy(policy, played):
    def gradient_norm(shift):
        def shifted(step):
            return replace(step, reply=replace(step.reply, logprobs=step.reply.logprobs + np.float32(shift)))

        episodes = [replace(each, steps=[*map(shifted, each.steps)]) for each in played]
        learner = Learner(policy, small("learner.minibatch=999", "algorithm.entropy=0"))
        return learner.train(episodes, np.zeros(len(steps(played))))["policy/grad_norm"]

    assert gradient_norm(0.04) / gradient_norm(0) == pytest.approx(np.exp(-0.04), rel=1e-3)


def test_a_users_loss_trains_also_where_the_advantage_is_zero(policy, played, tmp_path):
    (tmp_path / "mine.py").write_text("def imitate(logprobs, old_logprobs, advantages, mask):\n    return -logprobs\n")
    config = small(f"algorithm.loss={tmp_path}/mine.py:imitate", "algorithm.entropy=0")
    learner = Learner(policy, config)
    turns = rows(played)[:20]
    batch = learner.prepare(turns, np.zeros(20))
    assert learner.accumulate(batch, range(20))["loss"] == pytest.approx(-torch.cat(batch.old).mean().item(), rel=1e-4)
    assert gradient(learner.policy.parameters).norm() > 0.01


@pytest.mark.parametrize("body", ["return -logprobs.mean()", "return -old_logprobs", "return 1 / 0"])
def test_a_users_loss_that_gives_no_loss_for_each_token_is_refused(tmp_path, body):
    (tmp_path / "mine.py").write_text(f"def bad(logprobs, old_logprobs, advantages, mask):\n    {body}\n")
    with pytest.raises(ConfigError, match="a loss for each token"):
        load_loss(small(f"algorithm.loss={tmp_path}/mine.py:bad").algorithm)


def test_later_epochs_keep_the_ratio_against_the_rounds_first_weights(policy, played):
    def trained(epochs):
        learner = Learner(policy, small("learner.minibatch=999", "learner.lr=3e-3", f"learner.epochs={epochs}"))
        metrics = learner.train(played, np.zeros(len(steps(played))))
        return learner.optimizers["optimizer"].steps, metrics["policy/clip_share"], flat(learner)

    once, thrice = trained(1), trained(3)
    assert once[:2] == (1, 0)
    assert thrice[0] == 3 and thrice[1] > 0
    assert not torch.equal(once[2], thrice[2])
