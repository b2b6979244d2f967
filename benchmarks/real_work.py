"""A round's work with real prompts, and replies whose lengths vary as real ones do."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np

import envs
from actors.rollout.engines import Request
from benchmarks.workload import SMOLLM2, Workload
from envs import Turn
from t2spo_ray.config import Config, EnvConfig, ModelConfig
from t2spo_ray.config.loading import with_settings
from t2spo_ray.modeling.chat import Chat
from t2spo_ray.modeling.hub import fetch_policy
from t2spo_ray.prompt import Prompt
from t2spo_ray.runs.schedule import task_stream
from t2spo_ray.types import Tokens

NOISE = 0.5
"""How often the script acts at random, which gives episodes like those of a half-trained policy."""
SPREAD, LONGEST = 0.5, 512
"""Reply lengths are log-normal, with this deviation, and cut at this length."""


def scripted_prompts(env: EnvConfig, tasks: int, group_size: int) -> list[list[Tokens]]:
    """The prompts of each episode of a round. The episodes are the same whatever `env.prompt` is."""
    spec, chat = envs.load(env), Chat.load(fetch_policy(ModelConfig(name=SMOLLM2)).folder)
    game, prompter, seeds, found = spec.make(), spec.prompter(think=True), count(), []
    for task in task_stream(game.tasks(env.split), 0, 0, tasks):
        for _ in range(group_size):
            now, rng = game.reset(task), random.Random(next(seeds))
            past: list[Turn] = []
            teacher, prompts = spec.teacher(game, now, rng), []
            while not now.done and len(past) < env.max_steps:
                prompts.append(chat.encode_prompt(prompter.prompt(past, now)))
                action = str(teacher(past, now))
                action = rng.choice(prompter.choices(past, now)) if rng.random() < NOISE else action
                past.append(Turn(now.text, action, now.actions))
                now = game.step(action)
            found.append(prompts)
    return found


def reply_length(mean: int, episode: int, step: int) -> int:
    """The number of tokens in a step's reply."""
    drawn = np.random.default_rng([episode, step]).lognormal(np.log(mean) - SPREAD**2 / 2, SPREAD)
    return int(np.clip(round(drawn), 8, LONGEST))


@dataclass(frozen=True)
class RealWorkload(Workload):
    """Scripted episodes on ALFWorld. Token ids are folded into the model's vocabulary, which keeps shared prefixes."""

    prompts: Sequence[Sequence[Tokens]] = ()

    @classmethod
    def of(cls, size: Workload, games: str) -> "RealWorkload":
        """The groups of `size` on a folder's games, with a prompt that is ordered as verl-agent's."""
        env = EnvConfig(data=games, prompt="full", max_steps=size.max_steps)
        return cls(**vars(size), prompts=scripted_prompts(env, size.tasks, size.group_size))

    def config(self, **learner: object) -> Config:
        return with_settings(super().config(**learner), {"rollout.max_reply_tokens": LONGEST})

    def lengths(self) -> list[int]:
        return [*map(len, self.prompts)]

    def request(self, episode: int, step: int) -> Request:
        prompt = self.prompts[episode][step] % self.shape["vocab_size"]
        return Request(
            Prompt(prompt), 1.0, episode * self.max_steps + step, max_tokens=reply_length(self.reply, episode, step)
        )
