"""What a run stored of its training rounds, without the token ids, which are slow to read and which no page shows."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from t2spo_ray.config import Config, EnvConfig
from t2spo_ray.config.loading import with_settings
from t2spo_ray.config.migration import REMOVED
from t2spo_ray.runs.episode_file import SCHEMA, TOKEN_COLUMNS, decode_steps, read_steps
from t2spo_ray.runs.folder import RunFolder
from t2spo_ray.types import Episode, Estimates, Floats, Metrics

TEXTS = ["observation", "reply", "action"]
COLUMNS = [name for name in SCHEMA.names if name not in TOKEN_COLUMNS]


@dataclass(frozen=True)
class StoredGroup:
    """A group's episodes and estimates, and its rows of the episode file."""

    episodes: list[Episode]
    estimates: Estimates
    steps: pa.Table

    def numbers(self, column: str) -> Floats:
        """A column's number for each step. One that was not stored is NaN."""
        return self.steps[column].to_numpy()

    @property
    def is_format_1(self) -> bool:
        """Whether the file is of the format that has no advantages, priors or state identities."""
        return bool(self.steps["reward"].null_count)


@dataclass(frozen=True)
class StoredRound:
    """A training round: its steps, the config that it was played with, and its metrics if they are logged yet."""

    number: int
    steps: pa.Table
    config: Config
    metrics: Metrics

    def env_of(self, task: str) -> EnvConfig:
        """The settings of the environment that a task belongs to."""
        members = self.config.env.members()
        return members.get(task.partition(":")[0]) or self.config.env

    def tasks(self) -> list[str]:
        """The task of each group, in their order."""
        return self.steps["task"].take(np.unique(self.steps["group"], return_index=True)[1]).to_pylist()

    def groups(self) -> Iterator[StoredGroup]:
        """The groups in their order. Each is built only when it is asked for."""
        return map(self.group, np.unique(self.steps["group"]).tolist())

    def group(self, number: int) -> StoredGroup:
        steps = self.steps.filter(pc.equal(self.steps["group"], number))
        return StoredGroup(*decode_steps(steps), steps)


class StoredRun:
    """A run folder's config and metrics, read once, and its training rounds on demand."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self.config = folder.required_config()
        self.played = folder.played("train")
        self.metrics = {int(line["round"]): line for line in folder.metrics()}
        self._resumes = (folder.manifest() or {}).get("resumes", [])

    def round(self, number: int) -> StoredRound:
        """Read a round that is in `played`."""
        steps = read_steps(*self._folder.episode_file("train", number), COLUMNS)
        return StoredRound(number, steps, self._config_of(number), self.metrics.get(number, {}))

    def _config_of(self, round: int) -> Config:
        """The config of a round's credit. The saved one is the last job's, so later resumes' changes are undone."""
        earlier = {
            key: before
            for resume in reversed(self._resumes)
            if resume["round"] >= round
            for key, (before, _) in resume["changes"].items()
            if key.startswith(("algorithm.", "credit.", "estimator.")) and key not in REMOVED
        }
        if not earlier:
            return self.config
        options = {f"algorithm.options.{key}": value for key, value in self.config.algorithm.options.items()}
        # An option that a resume added has None as its earlier value, and must go so that its default applies.
        kept = {key: value for key, value in (options | earlier).items() if value is not None or ".options." not in key}
        bare = self.config.algorithm.model_copy(update={"options": {}})
        return with_settings(self.config.model_copy(update={"algorithm": bare}), kept)
