"""Small builders that the tests share."""

import asyncio
from contextlib import nullcontext

import numpy as np
import safetensors.torch
import torch

import envs
from actors.rollout.engines import make_engine
from actors.rollout.loop import RolloutLoop
from actors.rollout.warmstart import demonstrations, warm_start
from learner.batching import Row
from t2spo_ray.config.loading import load_config
from t2spo_ray.modeling.chat import Chat
from t2spo_ray.modeling.policy import in_buckets
from t2spo_ray.runs.schedule import training_round
from t2spo_ray.types import Assignment, Episode, Reply, Step

SMALL = [
    "env.max_steps=6",
    "env.generator={receptacles: 4, objects: 2, task_types: [pick], train_games: 64, eval_games: 9}",
    "model.tiny={layers: 2, heads: 2}",
    "warmstart={steps: 120, episodes: 200, batch: 16, lr: 3e-3, noise: 0.1, mistakes: 0}",
    "rollout={workers: 1, tasks: 3, group_size: 4, max_prompt_tokens: 400, max_reply_tokens: 24}",
    "estimator.min_support=8",
    "credit.gate_by=constant",  # which selects t2spo, with credit from the second round on
    "learner={minibatch: 32, lr: 3e-4}",
]


def small(*overrides):
    """The quickstart, shrunk to seconds."""
    return load_config("quickstart", [*SMALL, *overrides])


def episode(length, ending="success", *, group=0, member=0, round=1, held_out=False, seen=None, malformed=()):
    """A made-up episode. `seen` is its observations, the final one included."""
    seen = seen or [f"You see {length - index} doors." for index in range(length + 1)]
    reply = Reply(np.array([5, 6], np.int32), np.zeros(2, np.float32))
    prompt = np.array([1, 2, 3], np.int32)
    steps = [
        Step(seen[index], (f"task {group}", seen[index]), prompt, reply, "", "look", index in malformed, True, 0)
        for index in range(length)
    ]
    return Episode(Assignment(f"task {group}", round, group, member, 0, 1.0, held_out), steps, ending, seen[-1])


def lessons(config):
    return list(demonstrations(envs.load(config.env), config))


def warm(config, folder):
    return list(warm_start(envs.load(config.env), config, nullcontext(folder)))


def rollout(folder, config, make_env=None, engine=None):
    chat = Chat.load(folder)
    engine = engine or make_engine(folder, chat.stop_ids, config)
    env_spec = envs.load(config.env)
    env_spec.make = make_env or env_spec.make
    return RolloutLoop(engine, chat, env_spec, config)


async def buckets(learner):
    """So small that a layer's weights come in several."""
    for bucket in in_buckets(learner.weights(), 20_000):
        yield safetensors.torch.save(bucket)


def assignments(config, round=1):
    return training_round(envs.from_config(config.env).tasks("train"), round, config)


def play(folder, config, make_env=None):
    return asyncio.run(rollout(folder, config, make_env).collect(assignments(config), version=0))


def steps(episodes):
    return [step for episode in episodes for step in episode.steps]


def rows(episodes):
    return [*map(Row.of, steps(episodes))]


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
