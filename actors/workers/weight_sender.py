"""Sends weights from GPU to GPU, over NCCL or CUDA IPC, through vLLM's weight transfer interface."""

from collections.abc import Iterator
from typing import Any

import ray
import torch
from vllm.distributed.weight_transfer.base import ParamMeta, WeightSource
from vllm.distributed.weight_transfer.factory import WeightTransferTrainerFactory
from vllm.distributed.weight_transfer.ipc_engine import IPCTrainerInitInfo
from vllm.distributed.weight_transfer.nccl_engine import NCCLTrainerInitInfo
from vllm.utils.network_utils import get_open_port

from actors.workers.handles import Handle, remote
from actors.workers.rollout import RolloutActor
from learner.update import Learner
from t2spo_ray.config import Config


class WeightSender:
    """The sending end of a transfer, in each rank of the learner."""

    def __init__(self, learner: Learner, config: Config) -> None:
        self._learner, self._config = learner, config
        self._workers: list[Handle[RolloutActor]] = []
        self._engine: Any = None

    def push(self, workers: list[Handle[RolloutActor]]) -> None:
        """Send the weights to these workers. An NCCL group cannot change, so other workers get a new one."""
        if workers != self._workers:
            self.close()
            gpus = max(1, int(self._config.rollout.gpus))
            source = Source(self._learner, getattr(torch, self._config.model.dtype))
            self._engine = WeightTransferTrainerFactory.trainer_init(
                self._init_info(1 + len(workers) * gpus), client=Client(workers, gpus), source=source
            )
            self._workers = workers
        self._engine.send_weights()

    def close(self) -> None:
        if self._engine:
            self._engine.shutdown()
        self._workers, self._engine = [], None

    def _init_info(self, members: int) -> Any:
        shared = {
            "rank": self._learner.ranks.rank,
            "packed": True,
            "packed_buffer_size_bytes": self._bucket_bytes(),
        }
        if self._config.transfer == "ipc":
            return IPCTrainerInitInfo(**shared)
        return NCCLTrainerInitInfo(ray.util.get_node_ip_address(), get_open_port(), members, **shared)

    def _bucket_bytes(self) -> int:
        """The buffer's size, which must hold the largest tensor."""
        largest = max(shape.numel() for shape in self._learner.policy.shapes().values())
        return max(self._config.learner.bucket_mib << 20, largest * getattr(torch, self._config.model.dtype).itemsize)


class Source(WeightSource):
    """The learner's weights, as vLLM's sender reads them."""

    def __init__(self, learner: Learner, dtype: torch.dtype) -> None:
        self._learner, self._dtype = learner, dtype

    def metadata(self) -> list[ParamMeta]:
        return [ParamMeta(name, self._dtype, tuple(shape)) for name, shape in self._learner.policy.shapes().items()]

    def __iter__(self) -> Iterator[tuple[str, torch.Tensor]]:
        return self._learner.weights()


class Client:
    """The rollout workers, as vLLM's sender calls them.

    vLLM's own Ray client gives every engine the same rank, as it expects them to be one deployment.
    """

    def __init__(self, workers: list[Handle[RolloutActor]], gpus: int) -> None:
        self._workers, self._gpus = workers, gpus

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        self._each("shutdown_weight_transfer_engine")
        calls = []
        for index, worker in enumerate(self._workers):
            place = {"rank_offset": init_info["rank_offset"] + index * self._gpus} if "rank_offset" in init_info else {}
            calls.append(
                remote(worker, RolloutActor.transfer)("init_weight_transfer_engine", {"init_info": init_info | place})
            )
        ray.get(calls)

    def start_weight_update(self) -> None:
        self._each("start_weight_update")

    def update_weights(self, update_info: object) -> None:
        self._each("update_weights", update_info=update_info)

    def finish_weight_update(self, weight_version: str | None = None) -> None:
        self._each("finish_weight_update")

    def _each(self, method: str, **arguments: object) -> None:
        ray.get([remote(worker, RolloutActor.transfer)(method, arguments) for worker in self._workers])
