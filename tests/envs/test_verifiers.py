"""The adapter for verifiers. That needs other versions of openai and mcp, so it runs in a process of its own."""

import os
import sys
import threading
from pathlib import Path

import psutil
import pytest

from t2spo_ray.runs.episode_file import read_episodes
from tests.commands import ROOT, environment, t2spo
from tests.servers import calls, chat_server

PACKAGES = Path(sys.prefix, "verifiers")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not PACKAGES.is_dir(), reason="scripts/test installs verifiers")]


def opener(request):
    """It opens door 0, and at door 10 it asks for the code for ever."""
    system, asked, *rest = request["messages"]
    assert (system["content"], request["tools"][0]["function"]["name"]) == ("Open it.", "vault_code")
    door = int(asked["content"].split()[1])
    return {"content": rest[-1]["content"]} if rest and not door else calls("vault_code", door=door)


def evaluated(url, folder, *settings):
    """The episodes of the vault's test tasks, of which none may need a process of its own."""
    path = os.pathsep.join([str(PACKAGES), environment()["PYTHONPATH"], str(ROOT / "tests/envs")])
    settings = ["env.name=verifiers:vault-taskset", "run.dir=run", *settings]
    result = t2spo("eval", "m", "agent", *settings, "--url", url, cwd=folder, PYTHONPATH=path, HOME=str(folder))
    assert result.returncode == 0 and "a process of its own" not in result.stderr, result.stderr
    return read_episodes(folder / "run/episodes/eval-000000.parquet")[0]


def test_a_taskset_runs_with_its_own_tools_and_rewards_also_when_it_is_cut_off(tmp_path):
    both_in_play = threading.Barrier(2)

    def answer(request):
        if len(request["messages"]) == 2:
            both_in_play.wait(120)
        return opener(request)

    with chat_server(answer) as (url, _):
        opened, stuck = evaluated(url, tmp_path, "env.options.taskset.doors=12", "env.max_steps=3")
    assert [step.action for step in opened.steps] == ["vault_code(door=0)", "0"]
    assert (opened.score, opened.info, opened.states_success) == (1.75, {"right": 1, "calls": 1}, False)
    assert (len(stuck.steps), stuck.ending, stuck.info["right"]) == (3, "truncated", 0) and stuck.score < 0
    (server,) = tmp_path.glob("server-*")
    assert not psutil.pid_exists(int(server.name.removeprefix("server-")))


def test_more_episodes_than_one_of_verifiers_pooled_servers_takes_share_a_process(tmp_path):
    all_in_play = threading.Barrier(34)

    def answer(request):
        all_in_play.wait(120)
        return {"content": "0"}

    with chat_server(answer) as (url, _):
        episodes = evaluated(url, tmp_path, "env.options.taskset.doors=340")
    assert [episode.info["right"] for episode in episodes] == [1] + [0] * 33
    assert len([*tmp_path.glob("server-*")]) == 1
