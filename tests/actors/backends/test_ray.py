"""The driver's side of the actors, on a real Ray."""

import gc
import pickle
import sys
import tracemalloc
from dataclasses import replace

import psutil
import pytest
import ray

from actors.backends.protocol import StateLost
from actors.backends.ray import cluster
from actors.backends.ray.backend import RayBackend
from actors.backends.stopping import StopSignal
from actors.workers import Job
from t2spo_ray.config import Resources
from t2spo_ray.errors import ConfigError, DataError
from t2spo_ray.runs.folder import RunFolder
from tests.commands import ONE_THREAD
from tests.helpers import assignments, small, steps, story
from tests.servers import until


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return RunFolder(tmp_path_factory.mktemp("team"))


@pytest.fixture(scope="module")
def team(policy, run):
    config = small(f"model.name={policy}", "warmstart.steps=0", "algorithm.name=grpo", *ONE_THREAD)
    with cluster.connect():
        team = RayBackend(Job(config, run), StopSignal(), print)
        team.restore(0)
        team.broadcast(0)
        yield team


def one_round(team, round, tasks):
    episodes = team.finish(team.start(assignments(small(f"rollout.tasks={tasks}"), round)))
    batch, _ = team.credit(round, episodes, team.read(episodes))
    team.broadcast(team.update(batch)["policy/version"])
    return batch


def child(name):
    (found,) = [each for each in psutil.Process().children(True) if f"ray::{name}" in "".join(each.cmdline())]
    return found


def test_the_driver_holds_no_episodes_and_no_weights(team):
    """verl#3453"""
    one_round(team, 1, tasks=2)
    tracemalloc.start()
    try:
        held = []
        for round in range(2, 10):
            one_round(team, round, tasks=2)
            gc.collect()
            sys._clear_type_cache()  # which keeps up to 4,096 names that were looked up, about 2 KB more each round
            references = len(ray._private.worker.global_worker.core_worker.get_all_reference_counts())
            held.append((tracemalloc.get_traced_memory()[0], references))
        peaks = []
        for round, tasks in ((10, 2), (11, 40)):
            tracemalloc.reset_peak()
            episodes = one_round(team, round, tasks)
            peaks.append(tracemalloc.get_traced_memory()[1])
    finally:
        tracemalloc.stop()
    assert held[-1][0] - held[1][0] < 20_000
    assert held[-1][1] <= held[1][1] + 2
    assert peaks[1] - peaks[0] < len(pickle.dumps(ray.get(episodes))) / 2


def test_a_killed_worker_plays_its_episodes_again_with_the_current_weights(team):
    work = assignments(small("rollout.tasks=6"))
    one_round(team, 12, tasks=2)
    undisturbed, victim = ray.get(team.finish(team.start(work))), child("RolloutActor")

    victim.suspend()  # so that it cannot finish the work that it is given
    rollout = team.start(work)
    team._dispatcher.advance(team._pool.ready)
    assert [worker.load for worker in team._pool.ready] == [len(work)]
    victim.kill()
    again = ray.get(team.finish(rollout))
    assert not victim.is_running()
    assert story(again) == story(undisturbed)
    assert {step.version for step in steps(again)} == {steps(undisturbed)[0].version} != {0}


def test_after_losing_the_memory_the_workers_go_back_to_the_checkpoints_weights(team, played):
    one_round(team, 14, tasks=2)
    child("MemoryActor").kill()
    with pytest.raises(StateLost, match="the memory died"):
        one_round(team, 15, tasks=2)
    team.restore(0)
    team.broadcast(0)
    assert story(ray.get(one_round(team, 1, tasks=6)).episodes) == story(played)


def test_on_a_shared_gpu_a_lost_engine_is_replaced_only_after_the_update(team, monkeypatch):
    episodes = team.finish(team.start(assignments(small("rollout.tasks=2"), 2)))
    run = team._config.run.model_copy(update={"shared_gpu": True})
    monkeypatch.setattr(team, "_config", team._config.model_copy(update={"run": run}))
    ray.kill(team._pool.workers[0].actor)
    until(lambda: team._pool.wait() or (team._pool.workers[0].starting and not team.workers))

    version = team.update(team.credit(2, episodes, team.read(episodes))[0])["policy/version"]
    for _ in range(3):
        team._pool.wait()
    assert not team._pool.workers
    team.broadcast(version)
    assert {step.version for step in steps(ray.get(one_round(team, 3, tasks=2)).episodes)} == {version}


def test_on_shared_gpus_a_rollout_waits_for_an_engine_that_takes_the_free_card(team, monkeypatch):
    run = team._config.run.model_copy(update={"shared_gpu": True})
    with monkeypatch.context() as patch:
        patch.setattr(team, "_config", team._config.model_copy(update={"run": run}))
        for bound in ("least", "most"):
            patch.setattr(team._pool, bound, 2)
        team.finish(team.start(assignments(small("rollout.tasks=1"), 4)))
        assert [team._cards[worker.actor] for worker in team._pool.ready] == [0, 1]
    until(lambda: team._pool.wait() or len(team._pool.workers) == 1)


def test_an_error_in_an_actor_reaches_the_driver_as_itself(team):
    with pytest.raises(DataError, match="train/no/such"):
        team.finish(team.start([replace(assignments(small())[0], task="train/no/such")]))


def test_fractions_of_gpus_are_counted_as_ray_packs_them(team):
    with pytest.raises(ConfigError, match="needs 300 GPUs"):
        cluster.require_resources({"rollout": (300, Resources(gpus=0.6)), "learner": (1, Resources(gpus=0.4))})
    with pytest.raises(ConfigError, match=r"learner\.cpus=9999"):
        cluster.require_resources({"learner": (1, Resources(cpus=9999))})
    with pytest.raises(ConfigError, match=r"learner\.resources\.steady=1"):
        cluster.require_resources({"learner": (1, Resources(resources={"steady": 1}))})
