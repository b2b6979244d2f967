"""A stranger's ideas, each of which is one new file and changes none of ours."""

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

from learner.loss import gspo, ppo
from t2spo_ray import make_algorithm
from t2spo_ray.config import AlgorithmConfig
from t2spo_ray.errors import ConfigError
from t2spo_ray.method.memory import Memory
from t2spo_ray.runs.episode_file import read_episodes
from t2spo_ray.types import Advantages, ScoredBatch
from tests.chats import play
from tests.commands import ROOT, command, metrics, results
from tests.helpers import SMALL, Learner, episode, rows, small, steps


@pytest.fixture
def train(policy, tmp_path):
    def train(folder, algorithm, *more):
        start = [f"model.name={policy}", "warmstart.steps=0", "run.ray=false", "eval.every=0", "wandb.mode=disabled"]
        command("train", *SMALL, *start, f"algorithm.name={algorithm}", f"run.dir={tmp_path / folder}", *more)
        return metrics(tmp_path / folder)

    return train


def test_a_running_baseline_survives_a_resume(train):
    algorithm, few = f"{ROOT}/examples/running_baseline.py:RunningBaseline", "env.generator.train_games=3"
    train("stopped", algorithm, few, "run.rounds=1")
    resumed = train("stopped", algorithm, few, "run.rounds=3", "run.resume=true")
    assert results(resumed) == results(train("steady", algorithm, few, "run.rounds=3"))


DISTILLATION = """
import numpy as np
from learner.readings import Reading
from t2spo_ray import Advantages, Algorithm, Needs
from t2spo_ray.modeling.packing import enable_packing
from t2spo_ray.modeling.policy import load_policy

class Teacher(Reading):
    def __init__(self, learner):
        super().__init__(learner)
        self.model = load_policy(learner.config.algorithm.options["teacher"], "cpu")
        enable_packing(self.model)

    def read(self, batch):
        return [each.numpy() for each in self.learner.logprobs(batch.rows, model=self.model)]

class Distillation(Algorithm):
    needs = Needs(readings=[f"{__file__}:Teacher"])

    class Options(Algorithm.Options):
        teacher: str

    def advantages(self, batch):
        teacher = batch.readings[f"{__file__}:Teacher"]
        gaps = [theirs - step.reply.logprobs for theirs, step in zip(teacher, batch.steps)]
        return Advantages(np.zeros(len(gaps)), per_token=gaps)
"""


def test_advantages_by_token_from_another_model_pull_the_policy_towards_it(train, policy, played, tmp_path):
    teacher = Learner(policy, small("learner.lr=3e-3", "algorithm.kl=0"))
    for _ in range(3):
        teacher.train(teacher.resampled(played), np.random.default_rng(0).normal(size=len(steps(played))))
    teacher.policy.save_merged(tmp_path / "teacher")
    (tmp_path / "distil.py").write_text(DISTILLATION)
    options = [f"algorithm.options.teacher={tmp_path}/teacher", "run.rounds=6", "learner.lr=1e-3"]
    train("run", f"{tmp_path}/distil.py:Distillation", *options)

    def gap(student):
        return (torch.cat(student.logprobs(rows(played))) - torch.cat(teacher.logprobs(rows(played)))).abs().mean()

    assert gap(Learner(tmp_path / "run/checkpoints/round-000006", small())) < 0.7 * gap(Learner(policy, small()))
    episodes, _ = read_episodes(file := tmp_path / "run/episodes/train-000001.parquet")
    expected = torch.cat(teacher.logprobs(rows(episodes))) - np.concatenate([s.reply.logprobs for s in steps(episodes)])
    assert np.concatenate(pq.read_table(file)["token_advantages"].to_pylist()) == pytest.approx(expected, abs=1e-4)


def test_an_advantage_on_every_token_is_that_advantage_on_the_step(policy, played):
    advantage, found = np.random.default_rng(0).normal(size=len(steps(played))), []
    by_token = [
        np.full(len(step.reply.ids), each / 2, np.float32) for step, each in zip(steps(played), advantage, strict=True)
    ]
    halves = Advantages(advantage / 2, per_token=by_token)
    tokens_alone = Advantages(0 * advantage, per_token=[2 * each for each in by_token])
    config = small("algorithm.entropy=0")  # so that a step without an advantage could be skipped
    for given in (Advantages(advantage), halves, tokens_alone):
        found.append(Learner(policy, config).update(ScoredBatch(played, {}, given)))
    assert found[1] == pytest.approx(found[0], rel=1e-3)
    assert found[2] == pytest.approx(found[0], rel=1e-3)


@pytest.mark.parametrize("loss", [ppo, gspo])
def test_a_tokens_advantage_moves_that_token_alone(loss):
    logprobs = torch.full((1, 3), -1.0, requires_grad=True)
    loss(logprobs, logprobs.detach(), torch.tensor([[0, 2.0, 0]]), torch.ones(1, 3), AlgorithmConfig()).sum().backward()
    assert logprobs.grad.tolist() == [[0, -2, 0]]


REWARD_MODEL = """
import numpy as np
from learner.readings import Reading
from t2spo_ray import Advantages, Algorithm, Needs

class Brevity(Reading):
    def read(self, batch):
        return np.array([-len(row.reply) for row in batch.rows])

class Scored(Algorithm):
    needs = Needs(readings=[f"{__file__}:Brevity", "hidden"])

    def advantages(self, batch):
        return Advantages(batch.readings[f"{__file__}:Brevity"], {"width": batch.readings["hidden"].shape[1]})
"""


def test_a_new_kind_of_reading_reaches_its_algorithm_beside_a_built_in_one(train, tmp_path):
    (tmp_path / "scored.py").write_text(REWARD_MODEL)
    assert train("run", f"{tmp_path}/scored.py:Scored", "run.rounds=1")[-1]["algorithm/width"] == 64
    stored = pq.read_table(tmp_path / "run/episodes/train-000001.parquet").to_pylist()
    assert [row["advantage"] for row in stored] == [-len(row["reply_ids"]) for row in stored]
    with pytest.raises(ConfigError, match="which only `t2spo train` has"):
        make_algorithm(f"{tmp_path}/scored.py:Scored")
    (tmp_path / "scored.py").write_text(REWARD_MODEL.replace('"hidden"]', '"hiden"]'))
    with pytest.raises(ConfigError, match="'hiden' is none of reference, hidden"):
        train("other", f"{tmp_path}/scored.py:Scored")


ADAPTER = """
from envs import Observation

class Riddles:
    def __init__(self, book, reward=1):
        self.book, self.reward = book, reward

    def tasks(self, split):
        return [split]

    def reset(self, task):
        return Observation(f"A riddle from {self.book}.")

    def step(self, action):
        return Observation("Right.", reward=self.reward, done=True)
"""


def test_a_package_adds_an_adapter_by_an_entry_point(tmp_path, monkeypatch):
    (tmp_path / "riddles.py").write_text(ADAPTER)
    (package := tmp_path / "riddles-1.dist-info").mkdir()
    (package / "METADATA").write_text("Name: riddles\nVersion: 1")
    (package / "entry_points.txt").write_text("[t2spo.envs]\nriddle = riddles:Riddles")
    monkeypatch.syspath_prepend(tmp_path)
    (played,), _ = play("riddle:Exeter", ["an onion"], "env.reply=text", "env.options.reward=3")
    assert (played.steps[0].observation, played.score) == ("A riddle from Exeter.", 3)


COUNTING = """
from collections import defaultdict
import numpy as np
from t2spo_ray import Advantages, Algorithm

class Counting(Algorithm):
    class Options(Algorithm.Options):
        step: int = 1

    def __init__(self, config):
        super().__init__(config)
        self.step, self.count, self.sums, self.seen = self.options.step, 0, np.zeros(2), defaultdict(lambda: 0)
        self.rng, self.function = np.random.default_rng(0), lambda: 0

    def advantages(self, batch):
        self.count += self.step
        self.sums += 1
        self.seen[str(self.count)] += 1
        self.last = 1
        return Advantages(np.ones(len(batch.steps)), {"state": self.count + self.sums[0] + len(self.seen)})
"""


def counting(folder, *options, source=COUNTING):
    (folder / "counting.py").write_text(source)
    return Memory(small(f"algorithm.name={folder}/counting.py:Counting", *options))


def state(memory):
    return memory.credit([episode(1)], {})[2]["algorithm/state"]


def test_plain_attributes_are_saved_with_no_code_and_a_changed_option_still_counts(tmp_path):
    first, second = counting(tmp_path), counting(tmp_path, "algorithm.options.step=10")
    assert [state(first), state(first)] == [3, 6]
    (saved := tmp_path / "saved").mkdir()
    first.save(saved)
    second.restore(saved)
    assert state(second) == 12 + 3 + 3


def test_a_round_that_fails_later_is_taken_out_of_the_algorithms_state(tmp_path):
    memory = counting(tmp_path)
    roll_back = memory.rollback_point()
    state(memory)
    roll_back()
    assert not hasattr(memory.algorithm, "last") and state(memory) == 3


def test_state_that_cannot_be_saved_is_named_and_stops_a_resume(tmp_path):
    memory = counting(tmp_path, source=COUNTING.replace("self.last = 1", "self.rng.random()"))
    state(memory)
    with pytest.warns(UserWarning, match=r"self\.rng"):
        memory.save(tmp_path)
    with pytest.raises(ConfigError, match=r"self\.rng.*save\(folder\)"):
        counting(tmp_path).restore(tmp_path)
