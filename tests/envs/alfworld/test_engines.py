"""The native engine against the real package, and against recorded episodes."""

import json
import lzma
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.alfworld_engines import play, script
from envs.alfworld import AlfWorld
from envs.alfworld.expert import Expert
from envs.alfworld.tasks import FOLDERS
from t2spo_ray.config import GeneratorConfig

pytestmark = pytest.mark.slow


def assert_engines_agree(data, task, generator=None):
    native, real = AlfWorld(data, generator=generator), AlfWorld(data, "textworld", generator)
    commands = script(native, task, steps=25, seed=0)
    expected = play(real, task, commands).observations
    real.close()
    assert play(native, task, commands).observations == expected
    return expected


@pytest.mark.parametrize(("folder", "games"), [(".", 2), ("legacy", 1)])
def test_engines_agree_on_real_games(package, data, folder, games):
    for task in random.Random(0).sample(AlfWorld(data / folder).tasks("valid_unseen"), games):
        assert assert_engines_agree(data / folder, task)[-1].success


@pytest.mark.parametrize("task_type", FOLDERS)
def test_engines_agree_on_generated_games(package, task_type):
    config = GeneratorConfig(task_types=(task_type,))
    task = AlfWorld("generated", generator=config).tasks("valid_seen")[0]
    assert assert_engines_agree("generated", task, config)[-1].success


def test_engines_agree_on_a_file_made_from_the_domain_and_grammar_in_the_wheel(package, document, install, tmp_path):
    grammar = (package / "data" / "alfred.twl2").read_text()
    document["grammar"] = grammar.replace("UNKNOWN GOAL", "look at alarmclock under the desklamp")
    install(document | {"pddl_domain": (package / "data" / "alfred.pddl").read_text(), "walkthrough": ["look"]})
    assert assert_engines_agree(tmp_path, "train/task/trial")[-1].success


def test_native_engine_replays_every_recorded_episode(sample, data):
    with lzma.open(sample / "trajectories.jsonl.xz", "rt") as lines:
        episodes = [json.loads(line) for line in lines]
    assert len(episodes) == 996
    env = AlfWorld(data)
    for episode in episodes:
        observation = env.reset(episode["game"])
        for step in episode["steps"]:
            assert (observation.text, observation.done) == (step["obs"], False), episode["game"]
            assert step["action"] in observation.actions
            observation = env.step(step["action"])
        assert observation.success == episode["success"], episode["game"]


@pytest.mark.parametrize(
    ("folder", "right", "wrong", "arrival"),
    [
        (".", "move {} to {}", "put {} in/on {}", "You arrive at desk 1."),
        ("legacy", "put {} in/on {}", "move {} to {}", "You arrive at loc "),
    ],
)
def test_each_wording_takes_its_own_verb_only(data, folder, right, wrong, arrival):
    """AgentGym#41: `put` became `move`."""
    env = AlfWorld(data / folder)
    observation = env.reset(next(task for task in env.tasks("valid_unseen") if "simple-Mug-None-Desk" in task))
    assert ("help" in observation.actions) == (folder == ".")
    expert = Expert(observation, random.Random(0))
    for _ in range(100):
        if (command := expert.act(observation)).startswith(("move", "put")):
            break
        observation = env.step(command)
    words = command.split()
    mug, desk = " ".join(words[1:3]), " ".join(words[-2:])
    assert observation.text.startswith(arrival.replace("desk 1", desk))
    assert env.step(wrong.format(mug, desk)).text == "Nothing happens."
    assert env.step(right.format(mug, desk)).success


def test_concurrent_games_equal_the_same_games_in_turn(engine):
    """alfworld#71: games corrupted each other across threads. Here some threads also share a game and a worker."""
    native = AlfWorld("generated")
    tasks = list(native.tasks("valid_unseen")[::50]) * 2
    scripts = [script(native, task, steps=15, seed=seed) for seed, task in enumerate(tasks)]
    in_turn = [play(native, task, commands).observations for task, commands in zip(tasks, scripts, strict=True)]
    envs = [AlfWorld("generated", engine) for _ in tasks]
    with ThreadPoolExecutor(len(tasks)) as threads:
        together = [played.observations for played in threads.map(play, envs, tasks, scripts)]
    assert together == in_turn
    assert all(env.blocking == (engine == "textworld") for env in envs)


def test_a_step_needs_a_running_episode():
    env = AlfWorld("generated")
    env.reset(env.tasks("train")[0])
    env.close()
    with pytest.raises(RuntimeError, match="call reset"):
        env.step("look")
