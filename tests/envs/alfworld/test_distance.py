import random
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from envs.alfworld import AlfWorld
from envs.alfworld.distance import distances
from envs.alfworld.expert import Expert
from envs.alfworld.generator import GeneratedGames
from envs.alfworld.native import Episode
from t2spo_ray.config import GeneratorConfig

GAMES = GeneratedGames(GeneratorConfig(receptacles=4, objects=2, train_games=60))


def breadth_first(episode):
    """Over every command that can change the room."""
    frontier, seen = [episode], {episode.key()}
    for depth in range(1, 20):
        frontier, parents = [], frontier
        for parent in parents:
            for command in [each for each in parent.commands if not each.startswith(("look", "inv", "help", "exam"))]:
                if (child := parent.fork()).step(command).success:
                    return depth
                if child.key() not in seen:
                    seen.add(child.key())
                    frontier.append(child)
    return None


@settings(max_examples=40)
@given(st.sampled_from(GAMES.tasks("train")), st.integers(0, 999), st.integers(0, 25))
def test_the_distance_is_that_of_a_search_over_all_commands(task, seed, length):
    episode, rng, actions = Episode(game := GAMES.game(task)), random.Random(seed), []
    for _ in range(length):
        if episode.fork().step(action := rng.choice(sorted(episode.commands))).success:
            break
        episode.step(action)
        actions.append(action)
    assert distances(game, actions)[-1] == breadth_first(episode)


@pytest.mark.slow
def test_in_real_games_no_step_gains_more_than_one_and_a_win_ends_at_zero(data):
    env = AlfWorld(data)
    for task in env.tasks("train")[::4]:
        now, actions = env.reset(task), []
        expert = Expert(now, random.Random(0))
        while not now.done and len(actions) < 50:
            actions.append(expert.act(now))
            now = env.step(actions[-1])
        found = env.distances(task, actions)
        assert all(before - after <= 1 for before, after in pairwise(found))
        assert (found[-1] == 0) == now.success
