"""Code that sets an alarm, changes the working folder or never returns."""

import threading
from pathlib import Path

import pytest
from joblib import cpu_count

import envs
from actors.driver.preflight import load_env
from actors.rollout.watching import guard_process
from t2spo_ray.config.loading import load_config
from tests.chats import play, play_config
from tests.own_code import game, group, reward, write

ALARMED = """
import os, time
from signal import ITIMER_REAL, SIGALRM, setitimer, signal

def graded(reply):
    try:
        signal(SIGALRM, lambda *_: 1 / 0)
        if reply == "slow":
            setitimer(ITIMER_REAL, 0.01)
            time.sleep(600)
        return 1.0
    except ZeroDivisionError:
        return -1.0
    except Exception:
        return 0.0
"""


def test_math_verify_scores_as_it_does_by_hand_in_a_few_processes(tmp_path):
    pytest.importorskip("math_verify")
    source = """
    import os
    from math_verify import parse, verify
    from envs import Outcome

    def reward(row, reply):
        return Outcome(verify(parse("$0.5$"), parse(reply)), info={"pid": os.getpid()})
    """
    episodes = group(reward(tmp_path, source), [r"$\frac{1}{2}$", "$2$"] * 8)
    assert [each.score for each in episodes] == [1, 0] * 8
    assert len({each.info["pid"] for each in episodes}) <= cpu_count() + 1


@pytest.mark.parametrize(
    ("step", "members"),
    [
        ("return Observation('', reward=graded(action), done=True)", "blocking = True"),
        ("pass", "async def step(self, action): return Observation('', reward=graded(action), done=True)"),
        ("return Observation('', done=True)", "def score(self, all): return [graded(e.steps[0].text) for e in all]"),
    ],
    ids=["blocking", "async", "judge"],
)
def test_an_alarm_rings_wherever_an_environment_sets_it(tmp_path, step, members):
    settings = game(tmp_path, step, members)
    write(tmp_path / "game.py", ALARMED + (tmp_path / "game.py").read_text())
    assert [each.score for each in group(settings, ["quick", "slow"])] == [1, -1]


def test_an_agent_can_set_an_alarm(tmp_path):
    agent = """
import json, urllib.request

class Agent:
    def tasks(self, split): return [split]
    async def run(self, task, endpoint):
        body = json.dumps({"messages": [{"role": "user", "content": "hello"}]}).encode()
        asking = urllib.request.Request(f"{endpoint.base_url}/chat/completions", body, {"X-Api-Key": endpoint.api_key})
        return graded(json.load(urllib.request.urlopen(asking))["choices"][0]["message"]["content"])
"""
    (played,), _ = play(write(tmp_path / "agent.py", ALARMED + agent), ["slow"])
    assert played.score == -1


LOOPING = """
import threading
def reward(row, reply):
    threading.current_thread().name = reply
    while reply == "loop":
        pass
    return -1.0
"""


def test_a_reply_that_always_hangs_the_reward_fails_and_its_loops_end(tmp_path):
    fine, hung = group(reward(tmp_path, LOOPING), ["fine", "loop"], "rollout.hang_seconds=1", "rollout.retries=1")
    assert (fine.score, fine.error) == (-1, "")
    assert (hung.score, hung.fault, hung.steps[0].malformed) == (-1, "", True) and "hang_seconds" in hung.error
    for thread in threading.enumerate():
        if thread.name == "loop":
            thread.join(60)
            assert not thread.is_alive()


def test_a_hang_that_does_not_repeat_is_not_the_policys(tmp_path):
    source = "import time\nWAITS = [0, 600]\ndef reward(row, reply): return time.sleep(WAITS.pop()) or 3"
    (played,) = group(reward(tmp_path, source), ["a"], "rollout.hang_seconds=1", "rollout.retries=1")
    assert (played.score, played.error) == (3, "")


def test_in_a_process_of_its_own_even_compiled_code_and_a_crash_are_given_up(tmp_path):
    source = ALARMED + "def reward(row, reply): return graded('') + eval(reply)"
    episodes = group(reward(tmp_path, source), ["1", "9**9**99", "os.kill(os.getpid(), 9)"], "rollout.hang_seconds=2")
    assert [(each.error[-16:], each.fault) for each in episodes] == [
        ("", ""),
        ("t.hang_seconds=2", ""),
        ("nded its process", ""),
    ]


MOVING = """
import json, os, tempfile, urllib.request
from pathlib import Path
from envs import Observation

def enter(task):
    os.chdir(tempfile.mkdtemp(dir=Path(__file__).parent))
    Path("task").write_text(task)

class Game:
    def tasks(self, split): return ["a", "b", "c"]
    def reset(self, task):
        enter(task)
        self.task = task
        return Observation("go")
    def step(self, action): return Observation("", done=True, success=Path("task").read_text() == self.task)

class Agent:
    def tasks(self, split): return ["a", "b", "c"]
    def run(self, task, endpoint):
        enter(task)
        body = json.dumps({"messages": [{"role": "user", "content": "hello"}]}).encode()
        asking = urllib.request.Request(f"{endpoint.base_url}/chat/completions", body, {"X-Api-Key": endpoint.api_key})
        urllib.request.urlopen(asking).read()
        return Path("task").read_text() == task and os.environ["OPENAI_AGENTS_DISABLE_TRACING"] == "1"
"""


@pytest.mark.parametrize("kind", ["Game", "Agent"])
def test_episodes_that_change_the_working_folder_each_keep_their_own(tmp_path, monkeypatch, kind):
    monkeypatch.chdir(tmp_path)
    config = load_config("agent", [f"env.name={write(tmp_path / 'moving.py', MOVING)}:{kind}", "rollout.retries=0"])
    episodes, _ = play_config(config, ["x"] * 3, envs.load(config.env).checked_tasks("train"))
    assert [each.success for each in episodes] == [True] * 3
    assert Path.cwd() == tmp_path


SANDBOXED = """
import multiprocessing, os

def reward(row, reply):
    sandbox = multiprocessing.get_context("fork").Process(target=os.chdir, args=["/"])
    sandbox.start()
    sandbox.join()
    return sandbox.exitcode == 0
"""


def test_a_sandbox_that_a_reward_forks_may_change_its_folder(tmp_path):
    assert [each.success for each in group(reward(tmp_path, SANDBOXED), ["red"])] == [True]


def test_a_second_run_in_a_process_can_check_the_expert_of_a_game_that_changes_its_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    guard_process()  # as the first run's rollout did
    file = write(tmp_path / "moving.py", MOVING.replace("class Game:", "class Game:\n    def expert(self): return 'x'"))
    config = load_config("agent", [f"env.name={file}:Game", "warmstart.steps=1", "eval.every=0"])
    assert load_env(config)[2].train == ["a", "b", "c"]
    assert Path.cwd() == tmp_path


def test_an_isolated_game_can_have_an_opponent(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    step = """
    __import__("os").chdir("/")
    return Observation("Next.", done=len(self.past) == 4, opponents_turn=len(self.past) % 2 == 1)
    """
    (episode,), _ = play_config(load_config("agent", game(tmp_path, step)), ["x"] * 9, ["train0"])
    assert (len(episode.steps), episode.ending) == (2, "failure")
