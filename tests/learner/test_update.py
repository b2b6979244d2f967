from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import PeftModel

from learner.loss import k3, surrogate
from learner.optimizer import rate_share
from t2spo_ray.config import AlgorithmConfig
from t2spo_ray.errors import T2spoError
from t2spo_ray.method.outcome import outcome_advantage
from t2spo_ray.modeling.policy import in_buckets, load_policy
from t2spo_ray.types import Advantages, ScoredBatch
from tests.helpers import PAPER, Learner, distances, play, rows, small, steps


def gradient(parameters):
    return torch.cat([parameter.grad.ravel() for parameter in parameters])


def flat(learner):
    return torch.cat([weight.ravel() for _, weight in learner.weights()])


def noise(count):
    return np.random.default_rng(0).normal(size=count)


def disturb(parameters):
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in parameters:
            parameter += 0.02 * torch.randn(parameter.shape, generator=generator)


def token_by_token(model, step, temperature):
    """The slow, obvious way: one unpadded forward pass, and a softmax over each token's own options."""
    logits = model(torch.tensor([[*step.prompt, *step.reply.ids]])).logits[0, len(step.prompt) - 1 : -1]
    for index, token in enumerate(step.reply.ids.tolist()):
        options = step.reply.allowed[index] if step.reply.allowed else list(range(logits.shape[1]))
        distribution = torch.distributions.Categorical(logits=logits[index, options] / temperature)
        yield distribution.logits[options.index(token)], distribution.entropy()


@pytest.mark.parametrize(
    ("ratio", "advantage", "dual_clip", "loss", "has_gradient"),
    [
        (1.1, 2, 3, -2.2, True),
        (1.5, 2, 3, -2.4, False),
        (0.5, 2, 3, -1.0, True),
        (0.5, -2, 3, 1.6, False),
        (2.0, -2, 3, 4.0, True),
        (5.0, -2, 3, 6.0, False),
        (5.0, -2, None, 10.0, True),
    ],
)
def test_the_surrogate_by_hand(ratio, advantage, dual_clip, loss, has_gradient):
    logprob = torch.tensor([ratio]).log().requires_grad_()
    value = surrogate(logprob, torch.tensor([float(advantage)]), AlgorithmConfig(dual_clip=dual_clip))
    value.backward()
    assert value.item() == pytest.approx(loss)
    assert bool(logprob.grad) == has_gradient


def test_k3_by_hand():
    assert k3(torch.tensor([0.5, 0.2]).log(), torch.tensor([0.25, 0.2]).log()).tolist() == pytest.approx(
        [0.193147, 0], abs=1e-6
    )


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["rollout.constrained=false"], ["learner.recompute=true"]], ids=str)
def test_the_gradient_equals_the_objective_written_token_by_token(policy, options):
    """Only generated tokens are in the loss and in its mean: no prompt and no padding (trl#6369)."""
    config = small("rollout.tasks=1", "rollout.temperature=0.6", "algorithm.kl=0.3", "algorithm.entropy=0.2", *options)
    episodes, learner, start = play(policy, config), Learner(policy, config), load_policy(policy, "cpu")
    advantage = noise(len(steps(episodes)))
    batch = learner.prepare(rows(episodes), advantage)
    disturb(learner.policy.parameters)
    passes, body = [], learner.policy.model.model
    for module in (body.embed_tokens, body.layers[0].mlp):
        module.register_forward_pre_hook(lambda module, _: passes.append(module))
    report = learner.accumulate(batch, range(len(advantage)))
    fast = gradient(learner.policy.parameters)
    assert report["clip_share"] > 0
    runs_of_a_block = passes.count(body.layers[0].mlp) / passes.count(body.embed_tokens)
    assert runs_of_a_block == (2 if "learner.recompute=true" in options else 1)

    learner.policy.model.zero_grad()
    losses = []
    for step, a in zip(steps(episodes), advantage, strict=True):
        now, then = token_by_token(learner.policy.model, step, 0.6), token_by_token(start, step, 0.6)
        for (logprob, entropy), (old, _) in zip(now, then, strict=True):
            ratio = (logprob - old.detach()).exp()
            gain = torch.min(ratio * a, ratio.clamp(0.8, 1.2) * a)
            kl = (1 / ratio + ratio.log() - 1).clamp(max=10)
            losses.append(-(gain.clamp(min=3 * a) if a < 0 else gain) + 0.3 * kl - 0.2 * entropy)
    torch.stack(losses).mean().backward()
    assert report["loss"] == pytest.approx(torch.stack(losses).mean().item(), abs=1e-5)
    torch.testing.assert_close(fast, gradient(learner.policy.parameters), atol=2e-5, rtol=1e-3)


@pytest.mark.slow
@settings(max_examples=6)
@given(budget=st.integers(1, 1500))
def test_any_split_into_microbatches_gives_one_gradient(policy, played, budget):
    """verl#5625"""
    found = []
    for tokens in (budget, 10**6):
        learner = Learner(policy, small(f"learner.microbatch_tokens={tokens}"))
        learner.accumulate(learner.prepare(rows(played)[:30], noise(30)), range(30))
        found.append(gradient(learner.policy.parameters))
    assert found[0].norm() > 0.01
    torch.testing.assert_close(*found, atol=1e-5, rtol=1e-3)


def test_an_empty_batch_changes_nothing(policy):
    """trl#6369"""
    learner = Learner(policy, small())
    before = flat(learner)
    assert learner.update(ScoredBatch([], {}, Advantages(np.zeros(0)))) == {}
    assert torch.equal(flat(learner), before)


@pytest.mark.slow
def test_with_no_weight_on_credit_or_no_support_the_update_is_plain_grpo(policy, played):
    def trained(*options):
        config = small(*options)
        learner, credit = Learner(policy, config), np.zeros(len(steps(played)))
        if config.algorithm.name == "t2spo":
            memory = distances(config.estimator, config.credit)
            memory.score(played)
            credit = memory.score(played).credit
        learner.train(played, credit)
        return flat(learner)

    grpo = trained("algorithm.name=grpo")
    assert torch.equal(trained(*PAPER, "credit.weight=0"), grpo)
    assert torch.equal(trained(*PAPER, "estimator.min_support=1000"), grpo)
    assert not torch.equal(trained(*PAPER), grpo)


def test_the_advantage_is_the_outcomes_plus_credit(policy, played):
    """At a ratio of 1 the loss is minus the advantage, averaged over tokens."""
    group = [item.with_score(float(index == 0)) for index, item in enumerate(played[:4])]
    credit = noise(len(steps(group)))
    outcome = np.repeat([1.5, -0.5, -0.5, -0.5], [len(item.steps) for item in group])
    metrics = Learner(policy, small("algorithm.entropy=0")).train(group, credit)
    tokens = [len(step.reply.ids) for step in steps(group)]
    assert metrics["policy/loss"] == pytest.approx(-np.average(outcome + credit, weights=tokens), abs=1e-5)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_group_of_equal_outcomes_still_learns_from_credit(policy, played, sign):
    group = [replace(item, ending="truncated") for item in played[:4]]
    learner = Learner(policy, small("algorithm.entropy=0", "learner.lr=1e-4"))
    credit, before = np.eye(len(steps(group)))[0] * sign, learner.logprobs(rows(group))[0].sum()
    learner.train(group, credit)
    assert sign * (learner.logprobs(rows(group))[0].sum() - before) > 1e-3


def test_episodes_from_older_weights_are_refused(policy, played):
    learner, credit = Learner(policy, small()), noise(len(steps(played)))
    learner.train(played, credit)
    with pytest.raises(RuntimeError, match="1 rounds old reached"):
        learner.train(played, credit)


def test_a_step_that_is_not_finite_is_skipped_and_counted(policy, played):
    learner, credit = Learner(policy, small("learner.minibatch=16")), noise(len(steps(played)))
    before, credit[3] = flat(learner), np.inf
    metrics = learner.train(played, credit)
    assert metrics["policy/skipped_steps"] == 1
    assert np.isfinite([*metrics.values()]).all()
    assert flat(learner).isfinite().all()
    assert not torch.equal(flat(learner), before)


def test_too_many_such_steps_in_a_row_stop_the_run_and_never_reach_the_weights(policy, played):
    learner = Learner(policy, small("learner.minibatch=16"))
    before = flat(learner)
    with pytest.raises(T2spoError, match="not finite in 4 optimizer steps in a row"):
        learner.train(played, np.full(len(steps(played)), np.nan))
    assert torch.equal(flat(learner), before)


@given(sizes=st.lists(st.integers(1, 50), max_size=20), limit=st.integers(1, 300))
def test_buckets_are_bounded_and_lose_nothing(sizes, limit):
    tensors = [(str(index), torch.full((size,), float(index))) for index, size in enumerate(sizes)]
    buckets = list(in_buckets(tensors, limit))
    assert all(len(bucket) == 1 or sum(each.nbytes for each in bucket.values()) <= limit for bucket in buckets)
    torch.testing.assert_close({name: each for bucket in buckets for name, each in bucket.items()}, dict(tensors))


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["learner.lora.rank=4"], ["learner.lora.rank=4", "learner.recompute=true"]])
def test_the_reference_stays_the_starting_policy(policy, played, options):
    learner, credit = Learner(policy, small("algorithm.kl=0.01", "learner.lr=3e-3", *options)), noise(len(rows(played)))
    start = torch.cat(learner.logprobs(rows(played)))
    assert learner.train(played, credit)["policy/kl"] > 0
    batch = learner.prepare(rows(played), credit)
    torch.testing.assert_close(torch.cat(batch.reference), start)
    assert (torch.cat(batch.old) - start).abs().max() > 0.1


def test_a_later_rounds_kl_term_is_against_the_starting_policy_and_not_the_sampler(policy, played):
    learner = Learner(policy, small("algorithm.kl=0.01", "learner={lr: 3e-3, minibatch: 999}"))
    start, credit = torch.cat(learner.logprobs(rows(played))), noise(len(rows(played)))
    learner.train(played, credit)
    expected = k3(torch.cat(learner.logprobs(rows(played))), start).mean().item()
    assert expected > 1e-3
    assert learner.train(learner.resampled(played), credit)["policy/kl"] == pytest.approx(expected, rel=1e-3)


def test_later_minibatches_have_the_learners_old_logprobs_and_not_a_sampler_that_is_off(policy, played):
    """The weights hardly move, so every ratio is 1. Against the sampler's, it would be outside the clip range."""

    def off(step):
        return replace(step, reply=replace(step.reply, logprobs=step.reply.logprobs - np.float32(0.03)))

    episodes = [replace(each, steps=[*map(off, each.steps)]) for each in played]
    learner = Learner(policy, small("algorithm.clip=0.01", "learner={lr: 1e-9, minibatch: 16}"))
    assert learner.train(episodes, noise(len(steps(played))))["policy/clip_share"] == 0


def test_lora_broadcasts_what_peft_would_merge(policy, played, tmp_path):
    learner = Learner(policy, small("learner.lora.rank=4", "learner.lr=3e-3"))
    learner.train(played, noise(len(steps(played))))
    learner.save(tmp_path)
    merged = PeftModel.from_pretrained(load_policy(policy, "cpu"), tmp_path).merge_and_unload()
    torch.testing.assert_close(dict(learner.weights()), dict(merged.named_parameters()))
    assert not torch.equal(flat(learner), flat(Learner(policy, small())))


@pytest.mark.parametrize(
    ("schedule", "shares"),
    [
        ("constant", [0.5, 1, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ("cosine", [0.5, 1, 1, 0.854, 0.5, 0.146]),
    ],
)
def test_the_learning_rate_by_hand(schedule, shares):
    config = small("run.rounds=6", "learner.warmup_rounds=2", f"learner.schedule={schedule}")
    assert [rate_share(config, round) for round in range(1, 7)] == pytest.approx(shares, abs=1e-3)


def test_a_round_of_warm_up_steps_as_with_a_lower_rate(policy, played):
    warming, lower = (
        Learner(policy, small(*each)) for each in (["learner.lr=4e-4", "learner.warmup_rounds=4"], ["learner.lr=1e-4"])
    )
    assert {each.train(played, noise(len(steps(played))))["policy/lr"] for each in (warming, lower)} == {1e-4}
    assert torch.equal(flat(warming), flat(lower))


@pytest.mark.parametrize("mean", ["tokens", "steps", "episodes", "constant"])
def test_each_way_to_average_the_loss_by_hand(policy, played, mean):
    """In the first mini-batch the ratio is 1, so a token's loss is minus its step's advantage."""
    config = small(
        f"algorithm.loss_mean={mean}", "algorithm.entropy=0", "learner.minibatch=1000", "learner.microbatch_tokens=300"
    )
    credit = noise(len(steps(played)))
    loss = Learner(policy, config).train(played, credit)["policy/loss"]
    advantage = outcome_advantage(played, config.algorithm) + credit
    lengths = np.array([len(step.reply.ids) for step in steps(played)])
    episodes = np.split(np.arange(len(lengths)), np.cumsum([len(episode.steps) for episode in played])[:-1])
    expected = {
        "tokens": np.average(advantage, weights=lengths),
        "steps": advantage.mean(),
        "episodes": np.mean([np.average(advantage[each], weights=lengths[each]) for each in episodes]),
        "constant": (advantage * lengths).mean() / config.rollout.max_reply_tokens,
    }
    assert -loss == pytest.approx(expected.pop(mean), abs=1e-5)
    assert all(abs(loss + other) > 1e-4 for other in expected.values())
