"""Trains the log-linear ALFWorld player with an algorithm, through the code that trains a model."""

import numpy as np

import envs
from actors.rollout.episode import Decision, Situation
from actors.rollout.loop import play_in_turn
from actors.rollout.policies import scripted
from envs.alfworld.player import LogLinearPlayer
from t2spo_ray.config import Config
from t2spo_ray.method.memory import Memory
from t2spo_ray.runs.schedule import Sampler, evaluation_round, solved_groups


def learning_curve(config: Config) -> dict[int, float]:
    """The player's held-out success at each evaluation, by the number of training episodes before it."""
    env_spec = envs.load(config.env)
    sampler = Sampler({"": env_spec.checked_tasks(config.env.split)}, config)
    held_out = env_spec.checked_tasks(config.held_out_split)
    player = LogLinearPlayer()
    memory = Memory(config)

    async def policy(situation: Situation) -> Decision:
        return scripted(player.act(situation.assignment, situation.past, situation.now), config)

    curve = {}
    played = 0
    for round in range(config.run.rounds + 1):
        if round:
            episodes = play_in_turn(policy, env_spec, config, sampler.assignments(round))
            advantages, _, _ = memory.credit(episodes, {})
            player.learn(advantages.per_step, config.learner.lr)
            sampler.observe(solved_groups(episodes))
            played += len(episodes)
        if round % config.eval.every == 0 or round == config.run.rounds:
            tried = play_in_turn(policy, env_spec, config, evaluation_round(held_out, round, config))
            curve[played] = float(np.mean([episode.success for episode in tried]))
    return curve
