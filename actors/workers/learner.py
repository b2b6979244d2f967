"""One rank of the learner, and the actor that makes the warm start on the same hardware."""

import os
import socket
from collections.abc import Iterator
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from actors.workers.base import Actor
from t2spo_ray.modeling.hub import loading
from t2spo_ray.runs.folder import WARMSTART
from t2spo_ray.runs.store import Store
from t2spo_ray.types import Advantages, Episode, Estimates, Metrics, Step

if TYPE_CHECKING:
    from actors.workers.handles import Handle, Ref
    from actors.workers.rollout import RolloutActor
    from actors.workers.weight_sender import WeightSender
    from learner.update import Learner

COLLECTIVE_TIMEOUT = timedelta(hours=1)
"""The other ranks wait this long while the first uploads or downloads a checkpoint."""


class WarmstartActor(Actor):
    """The actor that fine-tunes the policy on demonstrations, before the other actors start."""

    def train(self, into: str) -> Iterator[float]:
        """Yield each step's loss, and then write the policy to `into` in the run folder."""
        from actors.rollout.warmstart import warm_start

        env_spec, config = self._env_spec(), self._job.inputs.localize(self._config, "model.name")
        yield from warm_start(env_spec, config, self._run.store.writing(into), self._device)


class LearnerActor(Actor):
    """One rank of the `Learner`. All ranks get the same calls."""

    _learner: "Learner"
    _sender: "WeightSender | None" = None

    def listen(self) -> tuple[str, int]:
        """Open the socket where the ranks meet, on rank 0, and return its address.

        torch by itself would listen on every interface.
        """
        import ray

        self._listener = socket.create_server((ray.util.get_node_ip_address(), 0))
        return self._listener.getsockname()[:2]

    def join(self, rank: int, host: str, port: int) -> None:
        """Join the ranks' process group."""
        import torch.distributed as dist

        if host == "127.0.0.1":
            for library in ("GLOO", "NCCL"):
                os.environ.setdefault(f"{library}_SOCKET_IFNAME", socket.if_indextoname(1))
        size, listener = self._config.learner.ranks, None if rank else self._listener.detach()
        store = dist.TCPStore(host, port, size, rank == 0, COLLECTIVE_TIMEOUT, master_listen_fd=listener)
        backend = "nccl" if self._device == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=COLLECTIVE_TIMEOUT)

    def restore(self, checkpoint: str | None, round: int) -> None:
        """Build the learner anew, from a checkpoint or from round 0's policy."""
        from learner.update import Learner
        from t2spo_ray.modeling.chat import Chat

        self._release()
        config = self._job.inputs.localize(self._config, "algorithm.name")
        with self._policy() as policy:
            self._learner, self._tokenizer = Learner(policy, config, self._device), Chat.load(policy, config).tokenizer
            self._require_savable(policy)
        if checkpoint:
            store, optimizers = self._store, self._learner.optimizers
            with store.reading(checkpoint, without=[*optimizers, "memory"]) if store else nullcontext() as folder:
                self._learner.restore(folder, round, optimizers=False)
            for name, optimizer in optimizers.items():
                optimizer.read(store, f"{checkpoint}/{name}")

    def run_reference(self, steps: list[Step]) -> None:
        """Run the reference pass on some steps of the batch that is being played."""
        self._learner.run_reference(steps)

    def update(self, batch: tuple[list[Episode], Estimates]) -> Metrics:
        """Train on a scored batch, and return the metrics."""
        import torch

        metrics = self._learner.update(batch[0], batch[1])
        if self._config.run.shared_gpu:
            torch.cuda.empty_cache()
        return metrics

    def is_at(self, round: int) -> bool:
        """Whether the weights are exactly those after that round."""
        return self._learner.is_at(round)

    def advantages(self) -> Advantages:
        """The advantages of the last update."""
        return self._learner.advantages

    def publish(self) -> tuple["Ref[bytes]", ...]:
        """Put the weights into Ray's object store, and return the buckets' references. Other ranks return none."""
        import ray

        if not self._learner.ranks.is_main:
            for _ in self._learner.weights():
                pass
            return ()
        return tuple(map(ray.put, self.buckets()))

    def buckets(self) -> Iterator[bytes]:
        """The weights, as safetensors files."""
        import safetensors.torch

        return map(safetensors.torch.save, self._learner.buckets())

    def push(self, workers: list["Handle[RolloutActor]"]) -> str | None:
        """Send the weights to these workers' engines, from GPU to GPU. Returns the fault, if the transfer broke."""
        from actors.workers.weight_sender import WeightSender

        self._sender = self._sender or WeightSender(self._learner, self._config)
        return self._sender.push(workers)

    def save(self, checkpoint: str) -> None:
        """Write the learner and the tokenizer into a checkpoint's draft.

        The optimizers, which are two thirds of it, go straight to the store: with S3 the rest needs a temporary folder.
        """
        base = f"{self._run}/{WARMSTART}" if self._config.warmstart.steps else self._config.model.name
        with self._store.writing(checkpoint) if self._store else nullcontext() as folder:
            self._learner.save(folder, base, optimizers=False)
            if folder:
                self._tokenizer.save_pretrained(folder)
        for name, optimizer in self._learner.optimizers.items():
            optimizer.write(self._store, f"{checkpoint}/{name}")

    @property
    def _store(self) -> Store | None:
        """The run's store on the main rank, which alone reads and writes checkpoints."""
        return self._run.store if self._learner.ranks.is_main else None

    def _require_savable(self, policy: Path) -> None:
        """Save all but the weights once, since transformers loads settings that it then refuses to write."""
        model = self._learner.policy.model
        with TemporaryDirectory() as folder, loading("model.name", policy):
            for part in (model.config, model.generation_config, self._tokenizer):
                part.save_pretrained(folder)

    def _release(self) -> None:
        """Free the present learner, since a GPU has no room for two."""
        import gc

        if self._sender:
            self._sender.close()
        vars(self).pop("_learner", None)
        self._sender = None
        gc.collect()
