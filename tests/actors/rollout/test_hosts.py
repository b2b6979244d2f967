"""Agents in their real processes: kept apart, given up, and closed."""

import os
import resource
import shutil
import textwrap

import psutil
import pytest

from t2spo_ray.config.loading import load_config
from tests.chats import play, play_config
from tests.commands import ROOT
from tests.servers import until

pytestmark = pytest.mark.slow

AGENT = """
import asyncio, json, os, pathlib, re, resource, subprocess, time, urllib.request
from envs import Outcome

HERE = pathlib.Path(__file__).parent
SETTINGS = {}

def ask(url, key, **settings):
    body = json.dumps({"messages": [{"role": "user", "content": "hello"}], **settings}).encode()
    request = urllib.request.Request(f"{url}/chat/completions", body, {"Authorization": f"Bearer {key}"})
    return json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"]

class Agent:
    played = False

    def tasks(self, split): return [split]

    def close(self):
        if self.played:
            (HERE / f"closed-{os.getpid()}-{id(self)}").touch()

    def run(self, task, endpoint):
        url, key, self.played = endpoint.base_url, endpoint.api_key, True
        (HERE / f"pid-{os.getpid()}").touch()
"""


@pytest.fixture
def agent(tmp_path):
    def write(body, kind="def"):
        source = AGENT.replace("def run", f"{kind} run") + textwrap.indent(textwrap.dedent(body), " " * 8)
        (tmp_path / "agent.py").write_text(source)
        return tmp_path / "agent.py"

    return write


def pids(folder):
    return {int(file.name.removeprefix("pid-")) for file in folder.glob("pid-*")}


def are_gone(processes):
    return not [
        each for each in psutil.process_iter(["status"]) if each.pid in processes and each.info["status"] != "zombie"
    ]


def test_agents_share_one_process_that_is_not_the_engines_and_are_closed_with_it(agent, tmp_path):
    episodes, _ = play(agent("return ask(url, key) == 'hi'"), ["hi"], count=3)
    assert all(episode.success for episode in episodes)
    assert len(pids(tmp_path) - {os.getpid()}) == 1 and are_gone(pids(tmp_path))
    assert len([*tmp_path.glob("closed-*")]) == 3


@pytest.mark.parametrize(
    ("place", "kind", "pause"),
    [
        ("os.environ", "def", "time.sleep"),
        ("SETTINGS", "def", "time.sleep"),
        ("SETTINGS", "async def", "await asyncio.sleep"),
    ],
)
def test_agents_that_keep_their_key_in_a_global_get_their_own_calls(agent, place, kind, pause):
    body = f"""
    try:
        {place}["KEY"] = key
        (HERE / f"key-{{os.urandom(8).hex()}}").touch()
        while len([*HERE.glob("key-*")]) < 4:  # until each has overwritten the others'
            {pause}(0.02)
        said = [ask(url, {place}["KEY"]) for _ in range(2)]
    except Exception:
        return False
    return Outcome(sum(map(int, said)), True)
    """
    episodes, _ = play(agent(body, kind), [*map(str, range(99))], count=4)
    assert [len(episode.steps) for episode in episodes] == [2] * 4
    assert all(episode.score == sum(int(step.text) for step in episode.steps) for episode in episodes)


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_an_isolated_agent_has_the_main_thread_of_its_own_process(agent, tmp_path, kind):
    body = """
    import signal
    signal.signal(signal.SIGALRM, signal.SIG_IGN)
    return bool(ask(url, key))
    """
    episodes, _ = play(agent(body, kind), ["hi"], "rollout.isolate_agents=true", count=2)
    assert all(episode.success for episode in episodes)
    assert len(pids(tmp_path)) == len([*tmp_path.glob("closed-*")]) == 2 and are_gone(pids(tmp_path))


@pytest.mark.parametrize("is_being_made", [False, True], ids=["playing", "being made"])
def test_an_agent_that_ends_its_process_takes_no_other_with_it(agent, is_being_made):
    body = """
    ask(url, key)
    if task == "exit":
        (HERE / f"exited-{os.getpid()}").touch()
        os._exit(0)
    self._outlive_an_exit()
    return True
    """
    file = agent(body)
    slow_but_for_two = f"""
    def __init__(self):
        SETTINGS[id(self)] = self
        if {is_being_made} and len(SETTINGS) > 2:
            self._outlive_an_exit()

    def _outlive_an_exit(self):
        while not any(HERE.glob("exited-*")) or (HERE / f"exited-{{os.getpid()}}").exists():
            time.sleep(0.02)
    """
    file.write_text(file.read_text() + slow_but_for_two)
    config = load_config("agent", [f"env.name={file}", "rollout.retries=0"])
    episodes, _ = play_config(config, ["hi"], ["exit", "exit", "stay", "stay"], set_aside=True)
    assert [episode.success for episode in episodes] == [False, False, True, True]
    assert all(episode.success or "process ended" in episode.fault for episode in episodes)


@pytest.mark.parametrize(
    ("request_", "fault"), [("url, key", ""), ("url, key, logprobs=True", "logprobs"), ("url, 'EMPTY'", "api_key")]
)
def test_an_agent_that_retries_for_ever_is_given_up_and_ended(agent, tmp_path, monkeypatch, request_, fault):
    monkeypatch.setattr("actors.rollout.agents.session.STUCK_SECONDS", 0.3)
    monkeypatch.setattr("actors.rollout.agents.hosted.CLOSE_SECONDS", 0.2)
    body = f"""
    while True:
        try:
            ask({request_})
        except BaseException:
            time.sleep(0.05)
    """
    episodes, _ = play(agent(body), ["hi"], "env.max_steps=2", "rollout.concurrency=1", count=2, set_aside=True)
    for episode in episodes:
        assert fault in episode.fault and (episode.ending, len(episode.steps)) == ("truncated", 0 if fault else 2)
    until(lambda: are_gone(pids(tmp_path)))


def test_an_agent_that_is_stuck_in_compiled_code_is_ended_with_the_programs_that_it_started(
    agent, tmp_path, monkeypatch
):
    monkeypatch.setattr("actors.rollout.agents.hosted.CLOSE_SECONDS", 0.2)
    body = """
    (HERE / f"pid-{subprocess.Popen(['sleep', '999']).pid}").touch()
    return bool(re.match("(a+)+b", "a" * 99))
    """
    (episode,), _ = play(agent(body), ["hi"], "rollout.hang_seconds=10", set_aside=True)
    assert "hang_seconds" in episode.fault and len(pids(tmp_path)) == 2
    until(lambda: are_gone(pids(tmp_path)))


@pytest.mark.skipif(not shutil.which("node"), reason="Node.js is not installed")
def test_an_agent_may_be_a_program_in_another_language(caplog):
    episodes, _ = play(ROOT / "examples/program_agent.py", ["11", "12"], "rollout.concurrency=1", count=2)
    assert [episode.success for episode in episodes] == [True, False] and not caplog.text


def test_the_limit_on_file_descriptors_is_raised(agent):
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, before[1]))
    body = "return bool([os.open(__file__, os.O_RDONLY) for _ in range(1100)] and ask(url, key))"
    try:
        assert play(agent(body), ["hi"])[0][0].success
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


def test_running_out_of_file_descriptors_is_a_fault_which_a_new_process_mends(agent, caplog):
    body = """
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    try:
        ask(url, key)
        return bool([os.open(__file__, os.O_RDONLY) for _ in range(100)])
    except OSError:
        return False
    """
    episodes, _ = play(agent(body), ["hi"], "rollout.concurrency=1", "rollout.retries=1", count=3)
    assert all(episode.success for episode in episodes) and "256 file descriptors" in caplog.text
