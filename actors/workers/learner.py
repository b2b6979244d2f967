"""One rank of the learner, and the actor that makes the warm start on the same hardware."""

import gc
import socket
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from actors.rollout.engines.loopback import LOOPBACK, keep_on_loopback
from actors.workers.base import Actor
from t2spo_ray.modeling.chat import Chat
from t2spo_ray.modeling.hub import loading
from t2spo_ray.monitoring.transcript import transcript
from t2spo_ray.runs.folder import WARMSTART
from t2spo_ray.types import Episode, Metrics, Readings, ScoredBatch, Step

if TYPE_CHECKING:
    from actors.workers.handles import Handle, Ref
    from actors.workers.rollout import RolloutActor
    from actors.workers.weight_sender import WeightSender
    from learner.update import Learner

COLLECTIVE_TIMEOUT = timedelta(hours=1)
"""The other ranks wait this long while the first downloads a checkpoint."""


class WarmstartActor(Actor):
    """The actor that fine-tunes the policy on demonstrations, before the other actors start."""

    def train(self, into: str) -> Iterator[float]:
        """Yield each step's loss, and then write the policy to `into` in the run folder."""
        from actors.rollout.warmstart import warm_start

        yield from warm_start(self._env_spec(), self._config, self._run.store.writing(into), self._device)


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

        if host == LOOPBACK:
            keep_on_loopback("GLOO")
            keep_on_loopback("NCCL")
        size = self._config.learner.ranks
        listener = None if rank else self._listener.detach()
        store = dist.TCPStore(host, port, size, rank == 0, COLLECTIVE_TIMEOUT, master_listen_fd=listener)
        backend = "nccl" if self._device == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=COLLECTIVE_TIMEOUT)

    def restore(self, checkpoint: str | None, round: int) -> None:
        """Build the learner anew, from a checkpoint or from round 0's policy."""
        from learner.checkpoint import restore_learner
        from learner.update import Learner

        self._release()
        with self._run.store.writing(""):  # every rank writes checkpoints, so refuse now a node that cannot
            pass
        with self._policy() as policy:
            self._learner = Learner(policy, self._config, self._job.needs, self._device)
            self._tokenizer = Chat.load(policy, self._config).tokenizer
            self._require_savable(policy)
        if checkpoint:
            restore_learner(self._learner, self._run.store, checkpoint, round)

    def read(self, episodes: list[Episode]) -> tuple[Readings, None]:
        """The readings of a round's episodes; and a `None` to wait on."""
        readings = self._learner.read(episodes)
        self._free_shared_gpu()
        return readings, None

    def update(self, batch: ScoredBatch) -> Metrics:
        """Train on a scored batch, and return the metrics."""
        metrics = self._learner.update(batch)
        self._free_shared_gpu()
        return metrics

    def check_probe(self, steps: list[Step]) -> None:
        """Refuse engines whose probes the present weights would not have sampled so."""
        self._learner.check_probe(steps)

    def transcript(self, episode: Episode) -> str:
        """An episode as the model saw it. The learner has the tokenizer, which the driver would have to fetch."""
        return transcript(episode, self._tokenizer.decode, self._config.run.episode_chars)

    def is_at(self, round: int) -> bool:
        """Whether the weights are exactly those after that round."""
        return self._learner.is_at(round)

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
        """Write the learner and the tokenizer into a checkpoint's draft."""
        from learner.checkpoint import save_learner

        base = f"{self._run}/{WARMSTART}" if self._config.warmstart.steps else self._config.model.name
        save_learner(self._learner, self._run.store, checkpoint, base)
        if self._learner.ranks.is_main:
            with self._run.store.writing(checkpoint) as folder:
                self._tokenizer.save_pretrained(folder)

    def _free_shared_gpu(self) -> None:
        import torch

        if self._config.run.shared_gpu:
            torch.cuda.empty_cache()

    def _require_savable(self, policy: Path) -> None:
        """Save all but the weights once, since transformers loads settings that it then refuses to write."""
        model = self._learner.policy.model
        with TemporaryDirectory() as folder, loading("model.name", policy):
            for part in (model.config, model.generation_config, self._tokenizer):
                part.save_pretrained(folder)

    def _release(self) -> None:
        """Free the present learner, since a GPU has no room for two."""
        if self._sender:
            self._sender.close()
        vars(self).pop("_learner", None)
        self._sender = None
        gc.collect()
