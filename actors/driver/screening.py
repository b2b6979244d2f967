"""Trains a small player with an algorithm, through the code that trains a model."""

from collections.abc import Callable

import numpy as np

import envs
from actors.rollout.episode import Decision, Situation
from actors.rollout.loop import play_in_turn
from actors.rollout.policies import scripted
from envs.alfworld.player import LogLinearPlayer
from t2spo_ray.config import Config
from t2spo_ray.method.memory import Memory
from t2spo_ray.runs.schedule import Sampler, evaluation_round, solved_groups
from t2spo_ray.studies.players import PLAYERS, View
from t2spo_ray.types import Assignment, Episode, Floats

ROUNDS_IN_A_POINT = 4


def learning_curve(config: Config, player: str | None = None) -> dict[int, float]:
    """A player's success by the number of training episodes so far. The default player is ALFWorld's own.

    That is on held-out tasks. With `eval.every=0` it is on the latest rounds' tasks, before they were learned from.
    """
    env_spec = envs.load(config.env)
    sampler = Sampler({"": env_spec.checked_tasks(config.env.split)}, config)
    held_out = env_spec.checked_tasks(config.held_out_split) if config.eval.every else []
    act, learn = _general_player(player, config) if player else _alfworld_player(config)
    memory = Memory(config)

    async def policy(situation: Situation) -> Decision:
        return scripted(act(situation), config)

    def play(assignments: list[Assignment]) -> list[Episode]:
        return play_in_turn(policy, env_spec, config, assignments)

    curve = {}
    successes: list[bool] = []
    for round in range(config.run.rounds + 1):
        if round:
            episodes = play(sampler.assignments(round))
            advantages, _, _ = memory.credit(episodes, {})
            learn(advantages.per_step)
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


def _alfworld_player(config: Config) -> tuple[Callable[[Situation], str], Callable[[Floats], None]]:
    player = LogLinearPlayer()
    return (
        lambda situation: player.act(situation.assignment, situation.past, situation.now),
        lambda advantages: player.learn(advantages, config.learner.lr),
    )


def _general_player(name: str, config: Config) -> tuple[Callable[[Situation], str], Callable[[Floats], None]]:
    rng = np.random.default_rng(config.run.seed)
    player = PLAYERS[name](config.learner.lr, rng)

    def act(situation: Situation) -> str:
        goal = situation.goal()
        # A compact prompt sums up a long page, of which a small player could make nothing.
        text = situation.messages[-1]["content"] if config.env.prompt == "compact" else situation.now.text
        past = [(turn.observation, turn.action) for turn in situation.past]
        view = View(goal, text.replace(goal, ""), situation.choices(), past)
        return player.act(view, rng, learning=not situation.assignment.held_out)

    return act, player.learn
