"""Generated games, and the scripted player that must win them."""

import os
import random
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from envs.alfworld import AlfWorld
from envs.alfworld.expert import Expert
from envs.alfworld.generator import SPLITS
from envs.alfworld.tasks import FOLDERS
from envs.protocol import Observation
from t2spo_ray.config import GeneratorConfig
from t2spo_ray.errors import DataError

pytestmark = pytest.mark.slow


def generated(**options):
    return AlfWorld("generated", generator=GeneratorConfig(**options))


def expert_wins(env, task, limit, noise=0.0):
    rng = random.Random(task)
    observation = env.reset(task)
    expert = Expert(observation, rng)
    for _ in range(limit):
        command = expert.act(observation)
        assert command in observation.actions
        observation = env.step(rng.choice(observation.actions) if rng.random() < noise else command)
        if observation.success:
            return True
    return False


def tour(env, task):
    """All that a player can see of a game: its introduction, and the inside of each receptacle."""
    first = env.reset(task)
    seen = [first.text]
    for receptacle in [command.removeprefix("go to ") for command in first.actions if command.startswith("go to ")]:
        env.step(f"go to {receptacle}")
        env.step(f"open {receptacle}")
        seen.append(env.step(f"examine {receptacle}").text)
    return tuple(seen)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    st.integers(0, 2**32), st.integers(4, 40), st.integers(2, 40), st.sampled_from(SPLITS), st.sampled_from([0, 0.3])
)
def test_games_have_the_asked_size_and_can_be_won_but_are_not_yet(seed, receptacles, objects, split, noise):
    env = generated(seed=seed, receptacles=receptacles, objects=objects, train_games=6, eval_games=6)
    for task in env.tasks(split):
        _, *insides = tour(env, task)
        assert len(insides) == receptacles
        assert sum(len(re.findall(r"\ba \w+ \d+", text)) for text in insides) == objects
        assert not env.step("look").done
        assert expert_wins(env, task, limit=1000 if noise else 2 * receptacles + 10, noise=noise)


def test_task_types_are_balanced_and_use_both_sentences():
    env = generated(train_games=120)
    tasks = env.tasks("train")
    assert list(tasks) == sorted(set(tasks))
    assert Counter(task.split("/")[1].split("-")[0] for task in tasks) == dict.fromkeys(FOLDERS.values(), 20)
    sentences = [env.reset(task).text.partition("Your task is to: ")[2] for task in tasks]
    openings = r"put (a (clean|hot|cool)|a|some|two)|look at|examine|clean some|heat some|cool some|find two"
    assert len({re.match(openings, sentence)[0] for sentence in sentences}) == 12


def test_held_out_games_are_in_no_training_split_even_in_the_smallest_rooms():
    games = {split: [] for split in SPLITS}
    for seed in (0, 1):
        env = generated(seed=seed, receptacles=4, objects=2, task_types=("look",), train_games=1000, eval_games=150)
        for split in SPLITS:
            games[split] += [tour(env, task) for task in env.tasks(split)]
    train, seen, unseen = (set(games[split]) for split in SPLITS)
    assert len(train) < len(games["train"]), "these rooms are so few that games repeat"
    assert not train & seen
    assert not train & unseen
    assert not seen & unseen


def test_games_depend_on_the_seed_and_not_on_the_process():
    code = (
        "from envs.alfworld.generator import *; games = GeneratedGames(GeneratorConfig(eval_games=12));"
        "print([games.document(task) for task in games.tasks('valid_seen')])"
    )
    root = Path(__file__).resolve().parents[3]
    first, second = (
        subprocess.check_output([sys.executable, "-c", code], cwd=root, env=os.environ | {"PYTHONHASHSEED": value})
        for value in ("1", "2")
    )
    assert first == second
    one, two = generated(seed=1), generated(seed=2)
    assert tour(one, one.tasks("train")[0]) != tour(two, two.tasks("train")[0])


@pytest.mark.parametrize(("folder", "split"), [(".", "valid_seen"), ("legacy", "valid_unseen")])
def test_the_expert_wins_real_games_and_recovers_from_random_commands(data, folder, split):
    env = AlfWorld(data / folder)
    tasks = env.tasks(split)
    assert sum(expert_wins(env, task, limit=50) for task in tasks) >= 0.9 * len(tasks)
    assert all(expert_wins(env, task, limit=600, noise=0.3) for task in tasks)


def test_the_expert_says_when_it_cannot_read_the_task():
    with pytest.raises(DataError, match="cannot read the task 'Tidy up"):
        Expert(Observation("Your task is to: Tidy up.", ["look"]), random.Random(0))


def test_a_room_may_hold_one_object_unless_its_task_needs_two():
    env = generated(receptacles=4, objects=1, train_games=12)
    for task in env.tasks("train"):
        observation = env.reset(task)
        expert = Expert(observation, random.Random(0))
        for _ in range(30):
            if not observation.done:
                observation = env.step(expert.act(observation))
        assert observation.success, task
