"""Handing out work to workers that are slow, hang, die and leave. The actors are Ray's; only their play is trivial."""

import asyncio
import os
import random
import time
from collections import Counter
from dataclasses import replace

import pytest
import ray

from actors.backends.ray import cluster
from actors.backends.ray.dispatch import Dispatcher
from actors.backends.ray.pool import WorkerPool
from t2spo_ray.errors import ModelError, T2spoError
from t2spo_ray.types import Assignment
from tests.helpers import small

WORK = [Assignment(f"task {index // 2}", 1, index // 2, index % 2, index, 1.0) for index in range(24)]


@ray.remote(num_cpus=0)
class Player:
    def __init__(self, number, habit):
        self.number, self.habit, self.steps = number, habit, 0

    async def start(self):
        if self.habit == "broken":
            raise ModelError("no such model")
        if self.habit == "stillborn":
            os._exit(1)

    async def pulse(self):
        return self.steps

    async def play(self, assignments):
        if self.habit == "frozen":
            time.sleep(3600)
        await asyncio.sleep(3600 if self.habit == "stuck" else 0.05)
        if self.habit == "dying" or "poison" in {each.task for each in assignments}:
            os._exit(1)
        self.steps += 1
        return [(each.seed, self.number) for each in assignments], None


class Bench:
    def __init__(self, habits, *options, **actor_options):
        self.spawned, self.said, self.asked, self.given = 0, [], None, Counter()

        def spawn(_):
            self.spawned += 1
            return Player.options(**actor_options).remote(self.spawned, habits.get(self.spawned, habits.get("all")))

        config = small("rollout.group_size=2", *options).rollout
        self.pool = WorkerPool(config, spawn, lambda: self.asked, self.said.append)
        self.pool.may_spawn = True

    def gather(self, count):
        deadline = time.monotonic() + 120
        while len(self.pool.ready) != count:
            assert time.monotonic() < deadline
            self.pool.wait()
        return self

    def collect(self, work=WORK, meddle=lambda: None):
        """Checks that each episode came once, and returns how many each worker played."""
        self.given = Counter()

        def play(worker, chunk):
            self.given[worker] += len(chunk)
            return worker.actor.play.options(num_returns=2).remote(chunk)

        dispatcher = Dispatcher(self.pool, play, lambda episodes: (ray.put(ray.get(episodes)), ray.put(None)))
        rollout = dispatcher.submit(work)
        while not rollout.is_done():
            meddle()
            dispatcher.advance(self.pool.ready)
        episodes = [episode for part in ray.get(rollout.parts()) for episode in part]
        assert [seed for seed, _ in episodes] == [each.seed for each in work]
        return Counter(number for _, number in episodes)


@pytest.fixture(scope="module", autouse=True)
def private_ray():
    with cluster.connect():
        yield


def test_a_worker_that_never_finishes_holds_up_no_round_and_is_given_less():
    bench = Bench({2: "stuck"}, "rollout.workers=2").gather(2)
    stuck, given = bench.pool.workers[1], []
    for _ in range(3):
        assert bench.collect() == {1: 24}
        given.append(bench.given[stuck])
    assert given[0] == 12 > given[1] > given[2]
    assert bench.spawned == 2


def be_patient(pool):
    """From now on no worker counts as hung, however busy the machine is."""
    pool.config = pool.config.model_copy(update={"hang_seconds": 600})


@pytest.mark.parametrize("habit", ["stuck", "frozen", "dying"])
def test_a_lone_worker_that_hangs_or_dies_is_replaced(habit):
    bench = Bench({1: habit}, *["rollout.hang_seconds=3"] * (habit != "dying"))
    bench.pool.say = lambda line: (bench.said.append(line), "hung" in line and be_patient(bench.pool))
    assert bench.collect() == {2: 24}
    assert any(("died" if habit == "dying" else "hung for over rollout.hang_seconds") in line for line in bench.said)


def test_a_task_that_kills_its_workers_is_named():
    work = [replace(each, task="poison") if each.group == 7 else each for each in WORK]
    with pytest.raises(T2spoError, match="3 rollout workers were lost while playing poison"):
        Bench({}, "rollout.retries=0").collect(work)


def test_workers_that_cannot_start_end_the_run():
    with pytest.raises(ModelError, match="no such model"):
        Bench({1: "broken"}).collect()
    with pytest.raises(T2spoError, match="2 rollout workers in a row failed to start"):
        Bench({"all": "stillborn"}, "rollout.retries=1").collect()


def test_a_leaving_worker_hands_its_work_back():
    bench = Bench({"all": "stuck"}, "rollout.workers=2", "rollout.retries=0").gather(2)

    def leave():
        if bench.given and not bench.asked:
            bench.asked = 1
        if len(bench.pool.workers) == 1 and sum(bench.given.values()) == 36:
            raise StopIteration

    with pytest.raises(StopIteration):
        bench.collect(meddle=leave)
    assert bench.given[bench.pool.workers[0]] == 24


def test_with_a_range_the_pool_fills_the_room_that_there_is():
    cpus = ray.cluster_resources()["CPU"]
    holder = Player.options(num_cpus=cpus - 1).remote(0, None)
    ray.get(holder.pulse.remote())
    bench = Bench({}, "rollout.max_workers=2", "rollout.cpus=1", num_cpus=1).gather(1)
    assert len(bench.collect()) == 1
    ray.kill(holder)
    assert len(bench.gather(2).collect()) == 2
    bench.pool.may_spawn = False
    bench.pool.make_room()
    assert ray.get(Player.options(num_cpus=cpus - 1).remote(0, None).pulse.remote(), timeout=60) == 0


@pytest.mark.parametrize("seed", range(2))
def test_random_kills_and_scaling_lose_and_double_nothing(seed):
    rng, bench = random.Random(seed), Bench({}, "rollout.workers=3", "rollout.concurrency=4").gather(3)
    blows = ["kill", "kill", "kill", 1, 2]
    rng.shuffle(blows)

    def meddle():
        if blows and (busy := [worker for worker in bench.pool.ready if worker.load]):
            if (blow := blows.pop()) == "kill":
                ray.kill(rng.choice(busy).actor)
            else:
                bench.asked = blow

    while blows:
        bench.collect(meddle=meddle)
    bench.collect()
    assert any("died" in line for line in bench.said)
