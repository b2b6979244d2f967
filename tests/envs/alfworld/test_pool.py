"""The life of the real package's worker processes."""

import copy
import pickle
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from envs.alfworld import AlfWorld
from envs.alfworld.generator import GeneratedGames
from envs.alfworld.pool import Pool, WorkerError, shared_pool
from t2spo_ray.config import GeneratorConfig
from t2spo_ray.errors import DataError, T2spoError

pytestmark = pytest.mark.slow

ROOT = Path(__file__).resolve().parents[3]
TASK = "train/pick_and_place_simple-000000/trial_0"


def run_script(tmp_path, body):
    """Runs a script that has no main guard, with a temporary folder of its own."""
    (tmp_path / "tmp").mkdir()
    (tmp_path / "script.py").write_text(f"import sys\nsys.path.insert(0, {str(ROOT)!r})\n{body}")
    command = [sys.executable, str(tmp_path / "script.py")]
    # Workers inherit stderr, so this returns only once they too have gone.
    return subprocess.run(command, env={"TMPDIR": str(tmp_path / "tmp")}, capture_output=True, text=True, timeout=120)


def test_a_killed_worker_fails_the_call_and_is_replaced(package):
    env = AlfWorld("generated", "textworld", processes=1)
    first = env.reset(TASK)
    (worker,) = shared_pool(1).workers
    worker.process.kill()
    with pytest.raises(WorkerError, match="died") as raised:
        env.step("look")
    assert not isinstance(raised.value, T2spoError)
    env.close()
    assert AlfWorld("generated", "textworld", processes=1).reset(TASK) == first
    assert worker not in shared_pool(1).workers


def test_new_environments_reuse_one_worker_and_one_copy_of_the_planner(package):
    shared_pool.cache_clear()
    pids = set()
    for close in (True, False, True):  # One that is dropped without `close` frees its slot too.
        env = AlfWorld("generated", "textworld")
        env.reset(TASK)
        pids |= {worker.process.pid for worker in shared_pool(2).workers}
        if close:
            env.close()
        del env
    (pid,) = pids
    assert len({area.path for area in psutil.Process(pid).memory_maps() if "libdownward" in area.path}) == 1


def test_a_worker_retires_after_its_games_but_finishes_them_first(package):
    pool, game = Pool(1, games_per_worker=2), GeneratedGames(GeneratorConfig()).document(TASK)
    pool.start(game, TASK).close()
    last = pool.start(game, TASK)
    (old,) = pool.workers
    pool.start(game, TASK).close()
    assert len(pool.workers) == 2
    assert last.step("inventory").text == "You are not carrying anything."
    last.close()
    pool.start(game, TASK).close()
    assert not old.alive
    assert len(pool.workers) == 1


@pytest.mark.parametrize("ending", ["", "os.kill(os.getpid(), 9)"], ids=["exit", "killed"])
def test_workers_and_their_files_go_with_the_parent(package, tmp_path, ending):
    body = f"""
import os
from envs.alfworld import AlfWorld
env = AlfWorld("generated", "textworld")
env.reset({TASK!r})
print(env.step("inventory").text, len(os.listdir(os.environ["TMPDIR"])), "textworld" in sys.modules, flush=True)
{ending}
"""
    result = run_script(tmp_path, body)
    assert result.stdout == "You are not carrying anything. 0 False\n", result.stderr
    assert not list((tmp_path / "tmp").iterdir())


def test_a_missing_package_names_the_extra(tmp_path):
    body = "sys.modules['alfworld'] = None\nfrom envs.alfworld import AlfWorld\nAlfWorld('generated', 'textworld')"
    error = run_script(tmp_path, body).stderr.splitlines()[-1]
    assert "ConfigError" in error
    assert "the `textworld` extra" in error


def test_a_game_that_the_package_rejects_is_named_and_spares_the_worker(package, document, install, tmp_path):
    path = install(document | {"grammar": "not a grammar {"})
    with pytest.raises(DataError, match="cannot load") as raised:
        AlfWorld(tmp_path, "textworld").reset("train/task/trial")
    assert str(path) in str(raised.value)
    assert all(worker.alive for worker in shared_pool(2).workers)
    assert "look" in AlfWorld("generated", "textworld").reset(TASK).actions


def test_an_environment_can_be_copied_before_it_plays():
    env = AlfWorld("generated")
    assert pickle.loads(pickle.dumps(env)).reset(TASK) == copy.deepcopy(env).reset(TASK) == env.reset(TASK)
