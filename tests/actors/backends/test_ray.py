"""The driver's side of the actors, on a real Ray."""

import gc
import pickle
import threading
import tracemalloc
from dataclasses import replace

import psutil
import pytest
import ray

import envs
from actors.backends.protocol import StateLost
from actors.backends.ray import cluster
from actors.backends.ray.backend import RayBackend
from actors.backends.stopping import StopSignal
from actors.workers import Job
from actors.workers.inputs import Inputs
from t2spo_ray.config import Resources
from t2spo_ray.errors import ConfigError, DataError
from t2spo_ray.runs.folder import RunFolder
from tests.helpers import assignments, small, steps, story


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return RunFolder(tmp_path_factory.mktemp("team"))


@pytest.fixture(scope="module")
def team(policy, run):
    config = small(f"model.name={policy}", "warmstart.steps=0", "algorithm.name=grpo")
    with cluster.connect():
        team = RayBackend(Job(envs.load(config.env), config, run, Inputs.of(config)), StopSignal(), print)
        team.restore(0)
        yield team


def one_round(team, round, tasks):
    team.collect(assignments(small(f"rollout.tasks={tasks}"), round))
    batch, _ = team.score(round)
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
    def play():
        team.collect(assignments(small("rollout.tasks=40")))
        return ray.get(team.score(13)[0])[0]

    one_round(team, 12, tasks=2)
    undisturbed, victim = play(), child("RolloutActor")

    def kill_at_work():
        idle = sum(victim.cpu_times()[:2])
        while sum(victim.cpu_times()[:2]) < idle + 0.1:
            pass
        victim.kill()

    killer = threading.Thread(target=kill_at_work)
    killer.start()
    again = play()
    killer.join()
    assert not victim.is_running()
    assert story(again) == story(undisturbed)
    assert {step.version for step in steps(again)} == {steps(undisturbed)[0].version} != {0}


def test_after_losing_the_memory_the_workers_go_back_to_the_checkpoints_weights(team, played):
    one_round(team, 14, tasks=2)
    child("MemoryActor").kill()
    with pytest.raises(StateLost, match="the memory died"):
        one_round(team, 15, tasks=2)
    team.restore(0)
    assert story(ray.get(one_round(team, 1, tasks=6))[0]) == story(played)


def test_an_error_in_an_actor_reaches_the_driver_as_itself(team):
    with pytest.raises(DataError, match="train/no/such"):
        team.collect([replace(assignments(small())[0], task="train/no/such")])


def test_fractions_of_gpus_are_counted_as_ray_packs_them(team):
    with pytest.raises(ConfigError, match="needs 300 GPUs"):
        cluster.require_resources({"rollout": (300, Resources(gpus=0.6)), "learner": (1, Resources(gpus=0.4))})
    with pytest.raises(ConfigError, match=r"learner\.cpus=9999"):
        cluster.require_resources({"learner": (1, Resources(cpus=9999))})
    with pytest.raises(ConfigError, match=r"learner\.resources\.steady=1"):
        cluster.require_resources({"learner": (1, Resources(resources={"steady": 1}))})


def test_the_reference_pass_runs_during_the_rollout_and_gives_the_same_update(team, policy, tmp_path):
    found = []
    for early in (True, False):
        options = [f"model.name={policy}", "warmstart.steps=0", "algorithm.name=grpo", "algorithm.kl=0.5"]
        options += ["rollout.concurrency=4", "learner.minibatch=32", "learner.lr=1e-4"]
        config, run = small(*options, f"learner.early_reference={early}"), RunFolder(tmp_path / str(early))
        backend = RayBackend(Job(envs.load(config.env), config, run, Inputs.of(config)), StopSignal(), print)
        backend.restore(0)
        backend.collect(assignments(small("rollout.tasks=24")))
        found.append(backend.update(backend.score(1)[0]))
    assert found[0].pop("system/early_reference_share") > 0.2 and found[1]["policy/kl"] > 0
    assert found[0] == pytest.approx(found[1], rel=0.01, abs=1e-5)
