"""What every actor is told about its run, and what all actors share."""

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from huggingface_hub.utils import disable_progress_bars

import envs
from t2spo_ray.config import Config, Resources
from t2spo_ray.method.registry import algorithm_needs, resolved
from t2spo_ray.modeling.hub import fetch_policy
from t2spo_ray.runs.folder import WARMSTART, RunFolder
from t2spo_ray.types import Episode, Needs


@dataclass(frozen=True)
class Job:
    """Everything that an actor needs to know of its run."""

    config: Config
    """With the estimator's `auto` keys filled in."""
    run: RunFolder
    sources: Mapping[str, bytes] | None = None
    """The `EnvSpec.sources` that the driver read."""
    seed_episodes: Sequence[Episode] = ()
    folder: Path = field(default_factory=Path.cwd)
    """The driver's working folder, from which the config's relative paths start."""
    began: float = field(default_factory=time.time)
    needs: Needs = field(init=False)
    """The algorithm's. The driver finds them, so that only the memory has to load a user's algorithm."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "config", resolved(self.config))
        object.__setattr__(self, "needs", algorithm_needs(self.config))


class Actor:
    """The base of the actors. `hardware` is what Ray reserved for it."""

    def __init__(self, job: Job, hardware: Resources, threads: int | None) -> None:
        if threads:
            os.environ["OMP_NUM_THREADS"] = str(threads)  # read when torch is imported
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
        disable_progress_bars()
        with suppress(OSError):  # a node that lacks the folder stays in Ray's copy of it
            os.chdir(job.folder)
        self._job = job
        self._config = job.config
        self._run = job.run
        self._device = "cuda" if hardware.gpus else "cpu"

    def ping(self) -> None:
        """Do nothing. An answer shows that the actor has a node and is not busy."""

    def _env_spec(self) -> envs.EnvSpec:
        return envs.load(self._config.env, self._job.sources)

    @contextmanager
    def _policy(self) -> Iterator[Path]:
        """A context that gives the folder of round 0's weights. Each node fetches a hub model by itself."""
        if self._config.warmstart.steps:
            with self._run.store.reading(WARMSTART) as folder:
                yield folder
        else:
            yield fetch_policy(self._config.model).folder


def required_actors(config: Config) -> dict[str, tuple[int, Resources]]:
    """How many actors a run cannot start without, and what each reserves, by config section."""
    return {
        "rollout": (config.rollout.worker_range[0], config.rollout),
        "estimator": (1, config.estimator if algorithm_needs(config).estimator else Resources()),
        "learner": (config.learner.ranks, config.learner),
    }
