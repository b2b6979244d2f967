"""What every actor is told about its run, and what all actors share."""

import copy
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from huggingface_hub.utils import disable_progress_bars

from actors.workers.inputs import Inputs
from envs import EnvSpec
from t2spo_ray.config import Config, Resources
from t2spo_ray.method.algorithm import Needs
from t2spo_ray.method.registry import algorithm_needs
from t2spo_ray.modeling.hub import fetch_policy
from t2spo_ray.runs.folder import WARMSTART, RunFolder
from t2spo_ray.types import Episode


@dataclass(frozen=True)
class Job:
    """Everything that an actor needs to know of its run."""

    env_spec: EnvSpec
    config: Config
    run: RunFolder
    inputs: Inputs
    seed_episodes: Sequence[Episode] = ()
    needs: Needs = field(init=False)
    """The algorithm's. They are found on the driver, so that rollout workers need no copy of a user's file."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "needs", algorithm_needs(self.config))


class Actor:
    """The base of the actors. `needs` is the hardware that it was given."""

    def __init__(self, job: Job, needs: Resources, threads: int | None) -> None:
        if threads:
            os.environ["OMP_NUM_THREADS"] = str(threads)  # read when torch is imported
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
        disable_progress_bars()
        self._job, self._config, self._run = job, job.config, job.run
        self._device = "cuda" if needs.gpus else "cpu"

    def ping(self) -> None:
        """Do nothing. An answer shows that the actor has a node and is not busy."""

    def _env_spec(self) -> EnvSpec:
        env_spec = copy.copy(self._job.env_spec)
        env_spec.config = self._job.inputs.localize(self._config, "env.data").env
        return env_spec

    @contextmanager
    def _policy(self) -> Iterator[Path]:
        """A context that gives the folder of round 0's weights.

        A model from the hub is fetched by each machine, at the commit that the driver pinned.
        """
        if self._config.warmstart.steps:
            with self._run.store.reading(WARMSTART) as folder:
                yield folder
        else:
            yield fetch_policy(self._job.inputs.localize(self._config, "model.name").model).folder


def required_actors(config: Config) -> dict[str, tuple[int, Resources]]:
    """How many actors a run cannot start without, and what each reserves, by config section."""
    return {
        "rollout": (config.rollout.worker_range[0], config.rollout),
        "estimator": (1, config.estimator if algorithm_needs(config).estimator else Resources()),
        "learner": (config.learner.ranks, config.learner),
    }
