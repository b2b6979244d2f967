"""The adapters for Gymnasium, MiniGrid and TextWorldExpress, on those libraries' own games."""

import random
import shutil
from contextlib import closing

import numpy as np
import pytest

import envs
from t2spo_ray.errors import ConfigError

gymnasium = pytest.importorskip("gymnasium")
needs_java = pytest.mark.skipif(not shutil.which("java"), reason="TextWorldExpress needs Java")


def random_episode(env, task, steps=200):
    rng, seen, actions = random.Random(0), [env.reset(task)], []
    while not seen[-1].done and len(actions) < steps:
        actions.append(rng.choice(seen[-1].actions))
        seen.append(env.step(actions[-1]))
    return seen, actions


@pytest.mark.parametrize(
    ("id", "names"),
    [
        ("Taxi-v4", "south,north,east,west,pick up,drop off"),
        ("CliffWalking-v1", "north,east,south,west"),
        ("Blackjack-v1", "stick,hit"),
        ("CartPole-v1", "0,1"),
        ("minigrid:MiniGrid-DoorKey-5x5-v0", "turn left,turn right,go forward,pick up,drop,toggle"),
        ("minigrid:MiniGrid-Dynamic-Obstacles-6x6-v0", "turn left,turn right,go forward"),
    ],
)
def test_rewards_and_endings_are_the_librarys_own(id, names):
    with closing(envs.make(f"gym:{id.removeprefix('minigrid:')}")) as env, closing(gymnasium.make(id)) as theirs:
        for seed in range(4):
            seen, actions = random_episode(env, str(seed))
            theirs.reset(seed=seed)
            for ours, action in zip(seen[1:], actions, strict=True):
                _, reward, terminated, truncated, _ = theirs.step(names.split(",").index(action))
                assert (ours.reward, ours.done) == (reward, terminated or truncated)
            assert random_episode(env, str(seed)) == (seen, actions) and seen[0].goal


def test_a_lake_is_told_truly_and_each_task_has_its_own():
    env = envs.make("gym:FrozenLake-v1", is_slippery=False)
    assert len({env.reset(str(seed)).text for seed in range(20)}) > 4  # more than the four corners
    outcomes = set()
    for seed in range(60):
        seen, actions = random_episode(env, str(seed))
        ahead = "the gift" if seen[-1].success else "a hole"
        assert f"{actions[-1].capitalize()} is {ahead}." in seen[-2].text or seen[-1].truncated
        outcomes.add(bool(seen[-1].success))
    assert outcomes == {True, False}
    assert envs.make("gym:FrozenLake-v1", desc=["SH", "FG"]).reset("1").text == (
        "North is a wall. South is ice. East is a hole. West is a wall. The gift is south by 1. The gift is east by 1."
    )


def test_a_grid_is_told_from_the_agents_side():
    env = envs.make("gym:MiniGrid-Empty-5x5-v0")
    assert env.reset("0").text == (
        "Ahead is empty. Left is wall. Right is empty. The green goal is ahead by 2. The green goal is right by 2."
    )
    assert env.step("fly").text.startswith("That is no action.")
    seen = [env.step(action) for action in ["go forward"] * 2 + ["turn right"] + ["go forward"] * 2]
    assert seen[-2].text.startswith("Ahead is the green goal.")
    assert (seen[-1].success, seen[-1].reward) == (True, pytest.approx(1 - 0.9 * 5 / 100))


def test_actions_and_the_goal_can_be_named():
    first = envs.make("gym:CartPole-v1", actions=["left", "right"], goal="Balance the pole.").reset("0")
    assert (first.actions, first.goal) == (["left", "right"], "Balance the pole.")


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("gym:Pendulum-v1", {}, "only Discrete"),
        ("gym:FrozenLak-v1", {}, "FrozenLake"),
        ("gym:CartPole-v1", {"actions": ["left"]}, "2 different names"),
        pytest.param("twx:chess", {}, "twx:chess", marks=needs_java),
    ],
)
def test_what_cannot_be_played_is_refused(name, options, message):
    with pytest.raises(ConfigError, match=message):
        envs.make(name, **options)


@needs_java
def test_games_that_share_a_java_machine_pay_what_the_library_pays():
    from textworld_express import TextWorldExpressEnv

    env, other = (envs.make("twx:twc", numLocations=1, numItemsToPutAway=1, includeDoors=False) for _ in range(2))
    theirs, rewards = TextWorldExpressEnv(), set()
    for task in env.tasks("test")[:6]:
        seen, actions = random_episode(env, task, 20)
        text, _ = theirs.reset(int(task[5:]), "test", "twc", "numLocations=1,numItemsToPutAway=1,includeDoors=0")
        assert text == seen[0].text == env.reset(task).text
        for ours, action in zip(seen[1:], actions, strict=True):
            other.reset("train-300")
            assert env.step(action) == ours
            assert theirs.step(action)[:3] == (ours.text, ours.reward, ours.done)
            rewards.add(ours.reward)
    assert 0.5 in rewards


@pytest.mark.parametrize("id", ["FrozenLake-v1", "Blackjack-v1", "CartPole-v1", "minigrid:MiniGrid-Empty-5x5-v0"])
def test_the_picture_is_the_librarys_rendering_and_no_text_gives_it_away(id):
    options = {"render_mode": "rgb_array"} | ({"map_name": "4x4"} if "Lake" in id else {})
    name = f"gym:{id.removeprefix('minigrid:')}"
    with closing(envs.make(name, **options)) as env, closing(gymnasium.make(id, **options)) as theirs:
        first = env.reset("3")
        theirs.reset(seed=3)
        assert (np.array(first.images[0].image()) == theirs.render()).all() and first.goal
        seen = env.step(first.actions[1])
        theirs.step(1)
        assert (np.array(seen.images[0].image()) == theirs.render()).all() and first.text == seen.text == ""
