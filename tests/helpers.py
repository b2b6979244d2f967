"""Small builders that the tests share."""

import asyncio
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

import envs
from actors.rollout.demonstrations import demonstrations
from actors.rollout.engines import make_engine
from actors.rollout.loop import RolloutLoop
from actors.rollout.policies import ModelPolicy
from actors.rollout.warmstart import warm_start
from learner import update
from learner.batching import Row
from learner.checkpoint import restore_learner, save_learner
from t2spo_ray.config import CreditConfig
from t2spo_ray.config.loading import load_config
from t2spo_ray.method.estimator.history import steps_to_success
from t2spo_ray.method.registry import ALGORITHMS, algorithm_needs, load_algorithm
from t2spo_ray.method.t2spo import DistanceEstimator
from t2spo_ray.modeling.chat import Chat
from t2spo_ray.modeling.policy import host_copies, in_buckets
from t2spo_ray.prompt import Prompt
from t2spo_ray.runs.schedule import Sampler
from t2spo_ray.runs.store import open_store
from t2spo_ray.types import Assignment, Batch, Episode, Estimates, Reply, ScoredBatch, Step

ON_REWARDS = [name for name in ALGORITHMS if name != "distill"]
"""The algorithms that need no teacher."""
SMALL = [
    "env.max_steps=6",
    "env.generator={receptacles: 4, objects: 2, task_types: [pick], train_games: 64, eval_games: 9}",
    "model.tiny={layers: 2, heads: 2}",
    "warmstart={steps: 120, episodes: 200, batch: 16, lr: 3e-3, noise: 0.1, mistakes: 0}",
    "rollout={workers: 1, tasks: 3, group_size: 4, max_prompt_tokens: 400, max_reply_tokens: 24}",
    "rollout.retry_seconds=0",
    "run.save_best=false",  # so that which rounds have checkpoints does not depend on scores
    "learner={minibatch: 32, lr: 3e-4}",
]
"""With the default algorithm."""
PAPER = ["algorithm.name=t2spo", "estimator.min_support=8", "credit.gate_by=constant"]
"""The paper's algorithm, with credit from the second round on."""
T2SPO_GIGPO = f"{Path(__file__).parents[1]}/examples/t2spo_gigpo.py:T2SPOGiGPO"
BARE = CreditConfig(weight=1, gate_by="constant")


def small(*overrides):
    """The quickstart, shrunk to seconds."""
    return load_config("quickstart", [*SMALL, *overrides])


class Learner(update.Learner):
    """The learner, with the stages around its update in single calls."""

    def __init__(self, folder, config, device="cpu"):
        super().__init__(folder, config, algorithm_needs(config), device)

    def train(self, episodes, credit):
        """Read the episodes, and update with the algorithm's advantages plus this step credit."""
        readings = self.read(episodes)
        algorithm = load_algorithm(self.config.algorithm)
        advantages = algorithm.advantages(Batch(episodes, replace(Estimates.none(episodes), credit=credit), readings))
        if algorithm.needs.prior:  # which has no predictions here
            advantages = replace(advantages, per_step=advantages.per_step + credit)
        return self.update(ScoredBatch(episodes, readings, advantages))

    def prepare(self, rows, advantage):
        """Rows for `accumulate`, whose old policy is the present one."""
        with self.policy.reference() as model:
            reference = self.logprobs(rows, model=model) if self.config.algorithm.kl else None
        return update.PreparedBatch(rows, advantage, self.logprobs(rows), reference, self.logprobs(rows))

    def resampled(self, episodes):
        """The episodes, as if the present weights had sampled them."""
        logprobs = iter(self.logprobs(rows(episodes)))

        def anew(step):
            return step.changed(version=self.version, reply=replace(step.reply, logprobs=next(logprobs).cpu().numpy()))

        return [replace(each, steps=[*map(anew, each.steps)]) for each in episodes]

    def save(self, folder, base=None):
        folder.mkdir(parents=True, exist_ok=True)
        save_learner(self, open_store(folder), ".", base)

    def restore(self, folder, version):
        restore_learner(self, open_store(folder), ".", version)


def episode(length, ending="success", *, group=0, member=0, round=1, held_out=False, seen=None, malformed=()):
    """A made-up episode. `seen` is its observations, the final one included. A success earns 1."""
    seen = seen or [f"You see {length - index} doors." for index in range(length + 1)]
    reply = Reply(np.array([5, 6], np.int32), np.zeros(2, np.float32))
    prompt = np.array([1, 2, 3], np.int32)
    steps = [
        Step(seen[index], (f"task {group}", seen[index]), prompt, reply, "", "look", index in malformed, True, 0)
        for index in range(length)
    ]
    made = Episode(Assignment(f"task {group}", round, group, member, 0, 1.0, held_out), steps, ending, seen[-1])
    return made.with_score(float(made.success))


def lessons(config):
    return list(demonstrations(envs.load(config.env), config))


def warm(config, folder):
    return list(warm_start(envs.load(config.env), config, nullcontext(folder)))


def rollout(folder, config, make_env=None, engine=None, version=0):
    chat = Chat.load(folder)
    engine = engine or make_engine(folder, chat.stop_ids, config)
    env_spec = envs.load(config.env)
    env_spec.make = make_env or env_spec.make
    model = ModelPolicy(engine, chat, config)
    model.resume(version)
    return RolloutLoop(model, env_spec, config, has_critic=algorithm_needs(config).critic)


async def buckets(learner):
    """So small that a layer's weights come in several."""
    for bucket in in_buckets(host_copies(learner.weights()), 20_000):
        yield safetensors.torch.save(bucket)


def assignments(config, round=1):
    return Sampler({"": envs.load(config.env).make().tasks("train")}, config).assignments(round)


def play(folder, config, make_env=None):
    return asyncio.run(rollout(folder, config, make_env).collect(assignments(config)))


def steps(episodes):
    return [step for episode in episodes for step in episode.steps]


def rows(episodes):
    return Row.of_steps(steps(episodes))


def row_of(prompt, reply):
    return Row(Prompt(prompt), reply)


def story(episodes):
    """All about some episodes that must not depend on rounding."""
    return [
        (e.assignment, e.ending, [(s.observation, s.prompt.tolist(), s.reply.ids.tolist()) for s in e.steps])
        for e in episodes
    ]


def gap(learner, episodes):
    """The largest difference between the sampler's log-probabilities and the learner's."""
    sampled = np.concatenate([step.reply.logprobs for step in steps(episodes)])
    return np.abs(torch.cat(learner.logprobs(rows(episodes))).numpy() - sampled).max()


def distances(config, credit):
    """T2SPO's estimator, with its own labels."""
    return DistanceEstimator(config, credit, lambda batch: steps_to_success(batch.episodes))
