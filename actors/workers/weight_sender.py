"""Sends weights from GPU to GPU, over NCCL or CUDA IPC, through vLLM's weight transfer interface."""

import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import ray
import torch
from ray.exceptions import RayError
from vllm.device_allocator.alloc_conf import non_expandable_allocations
from vllm.distributed.weight_transfer.base import ParamMeta, WeightSource
from vllm.distributed.weight_transfer.factory import WeightTransferTrainerFactory
from vllm.distributed.weight_transfer.ipc_engine import IPCTrainerInitInfo
from vllm.distributed.weight_transfer.nccl_engine import NCCLTrainerInitInfo

from actors.rollout.engines.loopback import LOOPBACK, keep_on_loopback
from actors.workers.faults import summarize
from actors.workers.handles import Handle, Ref, remote
from actors.workers.rollout import RolloutActor
from learner.update import Learner
from t2spo_ray.config import Config


class WeightSender:
    """The sending end of a transfer, in each rank of the learner."""

    def __init__(self, learner: Learner, config: Config) -> None:
        self._learner = learner
        self._config = config
        self._workers: list[Handle[RolloutActor]] = []
        self._engine: Any = None
        self._source = Source(learner)

    def push(self, workers: list[Handle[RolloutActor]]) -> str | None:
        """Send the weights to these workers. If that fails, returns the error; the learner stays usable.

        An NCCL group has fixed members, so a new one is made whenever the set of workers changes.
        """
        self._source.begin()
        try:
            if workers != self._workers:
                self.close()
                self._engine = self._connect(workers)
                self._workers = workers
            # CUDA IPC cannot share memory that was allocated with `expandable_segments:True`.
            with non_expandable_allocations() if self._config.transfer == "ipc" else nullcontext():
                self._engine.send_weights()
            if self._client.fault:
                raise self._client.fault
        except Exception as error:
            if not self._learner.ranks.is_main:
                raise
            fault = self._source.fault or error
            self._abort(fault)
            self._source.finish()
            return summarize(fault)
        return None

    def close(self) -> None:
        with self._source.lock:
            engine = self._engine
            self._engine = None
            self._workers = []
            if engine:
                engine.shutdown()

    def _abort(self, fault: Exception) -> None:
        """End the transfer, from any thread. A broadcast to a lost worker returns only once its group is aborted."""
        self._source.fault = self._source.fault or fault
        self.close()

    def _connect(self, workers: list[Handle[RolloutActor]]) -> Any:
        gpus = max(1, int(self._config.rollout.gpus))

        def on_fault(fault: Exception) -> None:
            if self._workers is workers:  # a late answer from an earlier group must not end this one
                self._abort(fault)

        # The driver gives up on the learner after `hang_seconds`, so a worker that hangs must be noticed sooner.
        seconds = self._config.rollout.hang_seconds / 2
        # Over IPC the ranks meet after each bucket, so the main one must go through all of them, also after a fault.
        self._client = Client(workers, gpus, seconds, None if self._config.transfer == "ipc" else on_fault)
        return WeightTransferTrainerFactory.trainer_init(
            self._init_info(1 + len(workers) * gpus), client=self._client, source=self._source
        )

    def _init_info(self, members: int) -> Any:
        shared = {
            "rank": self._learner.ranks.rank,
            "packed": True,
            "packed_buffer_size_bytes": self._config.learner.bucket_mib << 20,
        }
        if self._config.transfer == "ipc":
            return IPCTrainerInitInfo(**shared)
        host = ray.util.get_node_ip_address()
        if host == LOOPBACK:
            keep_on_loopback("NCCL")
        with socket.create_server((host, 0)) as free:  # vLLM's own search for a port binds every interface
            port = free.getsockname()[1]
        return NCCLTrainerInitInfo(host, port, members, **shared)


class Source(WeightSource):
    """The learner's weights, as vLLM's sender reads them."""

    def __init__(self, learner: Learner) -> None:
        self._learner = learner
        self.lock = threading.Lock()
        """Held while the group is shut down. No broadcast may start meanwhile."""
        self.begin()

    def begin(self) -> None:
        """Start over, for the next transfer."""
        self._unsent = self._learner.weights()
        self.fault: Exception | None = None

    def finish(self) -> None:
        """Gather the weights that were not sent, since the other ranks are waiting to do so."""
        for _ in self._unsent:
            pass

    @cached_property
    def metadata(self) -> list[ParamMeta]:
        policy = self._learner.policy
        return [ParamMeta(name, each.dtype, each.shape) for name, each in policy.meta_weights(policy.forward.dtype)]

    def iter_full(self) -> Iterator[tuple[str, torch.Tensor]]:
        self._unsent = self._learner.weights()
        for pair in self._unsent:
            with self.lock:
                if self.fault:
                    raise self.fault
            yield pair


@dataclass
class Client:
    """The rollout workers, as vLLM's sender calls them.

    vLLM's own Ray client gives every engine the same rank, as it expects them to be one deployment. Without
    `on_fault`, a worker's error is only kept in `fault`, and later calls do nothing.
    """

    _workers: list[Handle[RolloutActor]]
    _gpus: int
    _seconds: float
    _on_fault: Callable[[Exception], None] | None
    fault: RayError | None = None

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        self._each("shutdown_weight_transfer_engine")
        calls = []
        for index, worker in enumerate(self._workers):
            place = {"rank_offset": init_info["rank_offset"] + index * self._gpus} if "rank_offset" in init_info else {}
            calls.append(
                remote(worker, RolloutActor.transfer)("init_weight_transfer_engine", {"init_info": init_info | place})
            )
        self._wait(calls)

    def start_weight_update(self) -> None:
        self._each("start_weight_update")

    def update_weights(self, update_info: object) -> None:
        self._each("update_weights", update_info=update_info)

    def finish_weight_update(self, weight_version: str | None = None) -> None:
        self._each("finish_weight_update")

    def _each(self, method: str, **arguments: object) -> None:
        if not self.fault:
            self._wait([remote(worker, RolloutActor.transfer)(method, arguments) for worker in self._workers])

    def _wait(self, calls: list[Ref[None]]) -> None:
        """Wait for all calls, or until the first fails: the other workers are then stuck in the collective."""
        try:
            while calls:
                done, calls = ray.wait(calls, timeout=self._seconds)
                ray.get(done or calls, timeout=None if done else 0)
        except RayError as error:
            self.fault = self.fault or error
            if self._on_fault:
                self._on_fault(error)
                raise
