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


def test_a_taskset_runs_with_its_own_tools_and_rewards_also_when_it_is_cut_off(tmp_path):
    path = os.pathsep.join([str(PACKAGES), environment()["PYTHONPATH"], str(ROOT / "tests/envs")])
    settings = ["env.name=verifiers:vault-taskset", "env.options.taskset.doors=12", "env.max_steps=3", "run.dir=run"]
    both_in_play = threading.Barrier(2)

    def answer(request):
        if len(request["messages"]) == 2:
            both_in_play.wait(120)
        return opener(request)

    with chat_server(answer) as (url, _):
        result = t2spo("eval", "m", "agent", *settings, "--url", url, cwd=tmp_path, PYTHONPATH=path, HOME=str(tmp_path))
    assert result.returncode == 0 and "a process of its own" not in result.stderr, result.stderr
    opened, stuck = read_episodes(tmp_path / "run/episodes/eval-000000.parquet")[0]
    assert [step.action for step in opened.steps] == ["vault_code(door=0)", "0"]
    assert (opened.score, opened.info, opened.states_success) == (1.75, {"right": 1, "calls": 1}, False)
    assert (len(stuck.steps), stuck.ending, stuck.info["right"]) == (3, "truncated", 0) and stuck.score < 0
    (server,) = tmp_path.glob("server-*")
    assert not psutil.pid_exists(int(server.name.removeprefix("server-")))
