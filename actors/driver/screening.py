"""Trains a small player with an algorithm, through the code that trains a model."""

import numpy as np

import envs
from actors.rollout.episode import Decision, Situation
from actors.rollout.loop import play_in_turn
from actors.rollout.policies import scripted
from envs.alfworld.player import AlfWorldPlayer
from t2spo_ray.config import Config
from t2spo_ray.method.memory import Memory
from t2spo_ray.runs.schedule import Sampler, evaluation_round, solved_groups
from t2spo_ray.studies.players import PLAYERS, View
from t2spo_ray.types import Assignment, Episode

ROUNDS_IN_A_POINT = 4


def learning_curve(config: Config, player_name: str | None = None) -> dict[int, float]:
    """A player's success by the number of training episodes so far. The default player is ALFWorld's own.

    That is on held-out tasks. With `eval.every=0` it is on the latest rounds' tasks, before they were learned from.
    """
    env_spec = envs.load(config.env)
    sampler = Sampler({"": env_spec.checked_tasks(config.env.split)}, config)
    held_out = env_spec.checked_tasks(config.held_out_split) if config.eval.every else []
    kind = PLAYERS[player_name] if player_name else AlfWorldPlayer
    player = kind(config.learner.lr, np.random.default_rng(config.run.seed))
    memory = Memory(config)

    async def policy(situation: Situation) -> Decision:
        goal = situation.goal()
        # A compact prompt sums up a long page, of which a small player could make nothing.
        text = situation.messages[-1]["content"] if config.env.prompt == "compact" else situation.now.text
        past = [(turn.observation, turn.action) for turn in situation.past]
        view = View(goal, text.replace(goal, ""), situation.choices(), past)
        assignment = situation.assignment
        return scripted(player.act(view, assignment.temperature, learning=not assignment.held_out), config)

    def play(assignments: list[Assignment]) -> list[Episode]:
        return play_in_turn(policy, env_spec, config, assignments)

    curve = {}
    successes: list[bool] = []
    for round in range(config.run.rounds + 1):
        if round:
            episodes = play(sampler.assignments(round))
            advantages, _, _ = memory.credit(episodes, {})
            player.learn(advantages.per_step)
            sampler.observe(solved_groups(episodes))
            successes += [episode.success for episode in episodes]
        if round % (config.eval.every or ROUNDS_IN_A_POINT) and round < config.run.rounds:
            continue
        if held_out:
            tried = play(evaluation_round(held_out, round, config))
            curve[len(successes)] = float(np.mean([episode.success for episode in tried]))
        elif round:
            curve[len(successes)] = float(np.mean(successes[max(curve, default=0) :]))
    return curve
