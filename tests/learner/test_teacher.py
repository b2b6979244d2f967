"""On-policy distillation: its gradient, its teachers, and whole runs."""

import itertools
import shutil
from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from transformers import AutoModelForCausalLM

from actors.driver.manifest import pin_models
from learner.update import PreparedBatch
from t2spo_ray.errors import ConfigError, ModelError
from t2spo_ray.method.memory import Memory
from t2spo_ray.runs.episode_file import read_episodes
from t2spo_ray.runs.folder import RunFolder
from t2spo_ray.types import Reply, ScoredBatch
from tests.commands import command, metrics, results
from tests.families import VOCABULARY, write_model
from tests.helpers import SMALL, Learner, episode, play, rows, small, steps

PROMPT = [1, 2, 3]
TOKENS = [5, 6, 7]
"""The whole vocabulary of the replies, by their masks."""


def distilling(teacher, *more):
    return small("algorithm={name: distill, kl: 0, entropy: 0}", f"teacher.name={teacher}", *more)


def every_reply():
    """An episode for each reply of two tokens."""
    made = episode(1)
    replies = [Reply(np.int32(ids), np.zeros(2, np.float32), [TOKENS] * 2) for ids in itertools.product(TOKENS, TOKENS)]
    return [replace(made, steps=[made.steps[0].changed(reply=reply)]) for reply in replies]


@pytest.mark.parametrize(("temperature", "family"), [(1.0, "Mistral"), (0.5, "Gemma 3 1B")])
def test_the_expected_gradient_is_that_of_the_exact_reverse_kl(tmp_path, temperature, family):
    """The student is packed. The second teacher cannot be, and both have more spare rows than the student."""
    student = write_model("Qwen3", tmp_path / "student")
    teacher = write_model(family, tmp_path / "teacher", vocab_size=VOCABULARY + 8)
    config = distilling(tmp_path / "teacher", f"rollout.temperature={temperature}")
    learner = Learner(tmp_path / "student", config)
    episodes = learner.resampled(every_reply())
    advantages, _, _ = Memory(config).credit(episodes, learner.read(episodes))
    sampled = [torch.tensor(step.reply.logprobs) for step in steps(episodes)]
    chance = np.array([each.sum().exp() for each in sampled])
    by_token = [*map(torch.tensor, advantages.per_token)]
    batch = PreparedBatch(rows(episodes), advantages.per_step, sampled, None, sampled, chance, False, by_token)
    learner.accumulate(batch, range(len(episodes)))

    inputs = torch.tensor([[*PROMPT, token] for token in TOKENS])
    ours, theirs = ((each(inputs).logits[:, -2:, TOKENS] / temperature).log_softmax(-1) for each in (student, teacher))
    kl = (ours.exp() * (ours - theirs.detach())).sum(-1)
    exact = (kl[0, 0] + ours[0, 0].exp().detach() @ kl[:, 1]) / 2
    exact.backward()
    assert exact > 0.05 and -chance @ np.mean(advantages.per_token, 1) == pytest.approx(exact.item(), rel=1e-4)
    for name, parameter in student.named_parameters():
        torch.testing.assert_close(learner.policy.named[name].grad, parameter.grad, atol=2e-5, rtol=1e-3)


@pytest.fixture(scope="module")
def teacher(policy, played, tmp_path_factory):
    """The policy after a few random updates."""
    learner = Learner(policy, small("learner.lr=3e-3", "algorithm.kl=0"))
    for _ in range(3):
        learner.train(learner.resampled(played), np.random.default_rng(0).normal(size=len(steps(played))))
    folder = shutil.copytree(policy, tmp_path_factory.mktemp("teacher") / "model")
    learner.policy.save_merged(folder)
    return folder


@pytest.mark.parametrize("constrained", [True, False])
def test_a_student_that_equals_its_teacher_has_no_advantage_at_any_temperature(policy, constrained):
    config = distilling(policy, f"rollout={{temperature: 1.7, constrained: {constrained}, tasks: 1}}")
    episodes = play(policy, config)
    advantages, _, logged = Memory(config).credit(episodes, Learner(policy, config).read(episodes))
    assert np.abs(np.concatenate(advantages.per_token)).max() < 1e-3 and abs(logged["teacher/kl"]) < 1e-4


def test_off_policy_steps_are_compared_with_the_present_student(policy, teacher, played):
    learner = Learner(teacher, distilling(teacher))  # as if training had arrived
    learner.version = 1
    found = learner.read(played)
    assert np.concatenate(found["policy"]) == pytest.approx(np.concatenate(found["teacher"]), abs=1e-4)


@pytest.mark.parametrize("algorithm", ["grpo", "ppo"])
def test_the_teachers_advantage_is_added_to_any_algorithms(policy, teacher, played, algorithm):
    config = small(f"algorithm.name={algorithm}", f"teacher={{name: {teacher}, weight: 0.5}}")
    won = [each for each in played if each.ending != "truncated"]  # the others lack the prompt that a critic needs
    readings = Learner(policy, config).read(won)
    both, _, logged = Memory(config).credit(won, readings)
    alone, _, _ = Memory(small(f"algorithm.name={algorithm}")).credit(won, readings)
    gaps = torch.cat(Learner(teacher, small()).logprobs(rows(won))) - np.concatenate(readings["policy"])
    assert both.per_step.tolist() == alone.per_step.tolist()
    assert np.concatenate(both.per_token) == pytest.approx(0.5 * gaps, abs=1e-4)
    assert logged["teacher/kl"] == pytest.approx(-gaps.mean().item(), abs=1e-4)
    losses = [Learner(policy, config).update(ScoredBatch(won, readings, each))["policy/loss"] for each in (both, alone)]
    assert losses[0] > losses[1] + 1e-3


def test_the_weight_fades_and_the_depth_grows():
    memory = Memory(distilling("any", "teacher={weight: 2, fade_rounds: 4, steps_per_round: 0.5}"))
    readings = {"teacher": [np.full(2, -depth - 1.0) for depth in range(3)], "policy": [np.zeros(2)] * 3}
    found = [memory.credit([episode(3, round=round)], readings) for round in (1, 3, 5)]
    assert [each[0] for each in found[0][0].per_token] == [-2, 0, 0]
    assert [each[0] for each in found[1][0].per_token] == [-1, -2, 0]
    assert found[2][0].per_token is None
    assert [found[2][2][f"teacher/{name}"] for name in ("kl", "kl_first_step", "kl_later_steps")] == [2, 1, 2.5]


def test_a_teacher_that_cannot_serve_is_refused_by_name(policy, tmp_path):
    def refusal(teacher, *more):
        with pytest.raises((ConfigError, ModelError)) as raised:
            pin_models(distilling(teacher, f"model.name={tmp_path}/student", *more), estimator=False)
        return str(raised.value)

    write_model("Qwen3", tmp_path / "student")
    write_model("Qwen3", tmp_path / "narrow", vocab_size=VOCABULARY - 1)
    write_model("Qwen3", tmp_path / "short", max_position_embeddings=64)
    assert f"teacher.name: {policy} has another vocabulary than {tmp_path}/student" in refusal(policy)
    assert "it scores 383 token ids, and the policy can sample 384" in refusal(tmp_path / "narrow")
    assert "short has 64 positions" in refusal(tmp_path / "short")
    assert "teacher.name: there is no folder" in refusal(tmp_path / "gone")
    with pytest.raises(ModelError, match="another vocabulary"):  # as when the warm start makes the tokenizer
        Learner(policy, distilling(tmp_path / "student"))
    with pytest.raises(ConfigError, match=r"needs a teacher\. Set teacher\.name"):
        Memory(small("algorithm.name=distill"))
    with pytest.raises(ConfigError, match=r"teacher\.weight would have no effect.*Set teacher\.name too"):
        command("train", "teacher.weight=2")


@pytest.fixture
def train(policy, tmp_path):
    def train(folder, *more):
        start = [f"model.name={policy}", "warmstart.steps=0", "run.ray=false", "eval.every=0", "wandb.mode=disabled"]
        command("train", *SMALL, *start, "algorithm.name=distill", f"run.dir={tmp_path / folder}", *more)
        return metrics(tmp_path / folder)

    return train


def test_a_run_nears_its_teacher_resumes_and_exports(train, teacher, tmp_path):
    options = [f"teacher.name={teacher}", "learner.lr=1e-3", "rollout={tasks: 8, group_size: 1}"]
    steady = train("steady", *options, "run.rounds=6")
    assert steady[-1]["teacher/kl"] < 0.6 * steady[1]["teacher/kl"]
    train("run", *options, "run.rounds=1")
    assert results(train("run", *options, "run.rounds=2", "run.resume=true")) == results(steady[:3])
    with pytest.raises(ConfigError, match=r"what teacher\.name names has other content"):
        train("run", *options, f"teacher.name={tmp_path}/steady", "run.rounds=3", "run.resume=true")
    with pytest.raises(ConfigError, match="was evaluated"):
        command("export", tmp_path / "run", tmp_path / "export", "--best")
    command("export", tmp_path / "run", tmp_path / "export")
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "export").num_parameters()
    for row in pq.read_table(tmp_path / "run/episodes/train-000002.parquet").to_pylist():
        assert len(row["token_advantages"]) == len(row["reply_ids"])


def test_a_run_with_adapters_teaches_as_its_export_would(train, teacher, tmp_path):
    train(
        "lora", f"teacher.name={teacher}", "learner={lr: 1e-2, lora: {rank: 2}}", "run={rounds: 2, checkpoint_every: 1}"
    )
    train("run", f"teacher={{name: {tmp_path}/lora, revision: 1}}", "run.rounds=1")
    command("export", tmp_path / "lora", tmp_path / "merged", "--round=1", "--merge")
    episodes, _ = read_episodes(file := tmp_path / "run/episodes/train-000001.parquet")
    theirs = torch.cat(Learner(tmp_path / "merged", small()).logprobs(rows(episodes)))
    gaps = theirs - np.concatenate([step.reply.logprobs for step in steps(episodes)])
    assert gaps.abs().max() > 0.1
    assert np.concatenate(pq.read_table(file)["token_advantages"].to_pylist()) == pytest.approx(gaps, abs=1e-4)
    assert RunFolder(tmp_path / "run").manifest()["teacher"]["revision"] == "1"
    with pytest.raises(ConfigError, match=r"teacher\.name: .* has these rounds: 1, 2"):
        train("other", f"teacher={{name: {tmp_path}/lora, revision: 7}}")
