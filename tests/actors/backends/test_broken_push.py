"""A worker that is lost while it gets weights does not take the learner with it.

Ray and vLLM's sender are real. NCCL needs GPUs, so a stand-in has the one trait that matters here: a broadcast to a
lost peer blocks until its group is aborted. `test_gpus.py` has the whole. `scripts/test-vllm` runs these.
"""

import os
import threading
import time
from importlib import metadata

import pytest
import ray

from actors.backends.ray import cluster
from tests.families import write_model
from tests.helpers import Learner, small

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not any(metadata.distributions(name="vllm")), reason="the official vLLM is not installed"),
]


class Group:
    rank = 0

    def __init__(self, blocks):
        self.blocks, self.sent, self.aborted = blocks, 0, threading.Event()

    def broadcast(self, _):
        assert not self.aborted.is_set(), "a broadcast on an aborted group crashes the process"
        self.sent += 1
        if self.blocks and self.sent == 3:
            assert self.aborted.wait(60)

    def destroy(self):
        self.aborted.set()


@pytest.fixture(scope="module")
def worker():
    class Worker:
        def __init__(self, at=None, does=None):
            self.at, self.does = at, does

        def transfer(self, method, arguments):
            if method == self.at:
                time.sleep(600 if self.does == "hangs" else 0.3)
                os._exit(1)

    def start(*arguments):
        actor = ray.remote(Worker).options(num_cpus=0).remote(*arguments)
        ray.get(actor.transfer.remote("", {}))
        return actor

    with cluster.connect():
        yield start


@pytest.mark.parametrize(
    ("at", "does", "seconds", "fault"),
    [
        ("update_weights", "dies", 600, "ActorDiedError"),
        ("update_weights", "hangs", 4, "GetTimeoutError"),
        ("start_weight_update", "dies", 600, "ActorDiedError"),
    ],
)
def test_the_sender_names_the_fault_finishes_its_gathers_and_serves_the_next_workers(
    tmp_path, worker, monkeypatch, at, does, seconds, fault
):
    from vllm.distributed.weight_transfer import nccl_engine

    from actors.workers.weight_sender import WeightSender

    write_model("Mixtral", tmp_path)
    options = ["rollout={engine: vllm, gpus: 1}", "learner.gpus=1"]
    config = small(*options, f"rollout.hang_seconds={seconds}")
    learner, gathered = Learner(tmp_path, config), []
    weights, count = learner.weights, len([*learner.weights()])
    broken, whole = groups = [Group(blocks=True), Group(blocks=False)]
    monkeypatch.setattr(learner, "weights", lambda: (gathered.append(each) or each for each in weights()))

    def open_endpoint(rendezvous, rank):
        assert (rendezvous.master_address, os.environ["NCCL_SOCKET_IFNAME"]) == ("127.0.0.1", "lo")
        return groups.pop(0)

    monkeypatch.delenv("NCCL_SOCKET_IFNAME", raising=False)
    monkeypatch.setattr(nccl_engine, "open_trainer_endpoint", open_endpoint)
    monkeypatch.setattr(
        nccl_engine, "packed_nccl_broadcast_producer", lambda iterator, group, **_: [*map(group.broadcast, iterator)]
    )
    sender = WeightSender(learner, config)

    stuck = worker("update_weights", "hangs")  # as the others are, once a peer has gone
    assert sender.push([stuck, worker(at, does)]).startswith(fault)
    assert broken.aborted.is_set() and broken.sent <= 3
    assert len(gathered) == count  # or other ranks would wait for ever
    ray.kill(stuck)

    sender._config = small(*options)  # a whole push may take any time
    assert sender.push([worker()]) is None
    assert whole.sent == count and not whole.aborted.is_set()
