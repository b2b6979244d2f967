"""What a run stored of its training rounds, without the token ids, which are slow to read and which no page shows."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from t2spo_ray.config import Config
from t2spo_ray.config.loading import with_settings
from t2spo_ray.monitoring.report.encoding import Json
from t2spo_ray.runs.episode_file import read_steps
from t2spo_ray.runs.folder import RunFolder
from t2spo_ray.types import NO_REPLY, Assignment, Episode, Estimates, Floats, Metrics, StateView, Step

TEXTS = ["observation", "reply", "action"]
COLUMNS = [
    *("task", "task_type", "goal", "group", "member", "ending", "score", "next_observation", "final"),
    *TEXTS,
    *("actions", "key", "malformed", "admissible", "reward"),
    *("distance", "mask", "credit", "note", "prior", "advantage"),
]


@dataclass(frozen=True)
class StoredGroup:
    """A group's episodes, and the numbers that were stored for their steps. A number that was not stored is NaN."""

    episodes: list[Episode]
    estimates: Estimates
    prior: Floats
    advantage: Floats
    is_format_1: bool
    """The file has no advantages, priors or state identities."""


@dataclass(frozen=True)
class StoredRound:
    """A training round: its steps, the config that it was played with, and its metrics if they are logged yet."""

    number: int
    steps: pa.Table
    config: Config
    metrics: Metrics

    def tasks(self) -> list[str]:
        """The task of each group, in their order."""
        return self.steps["task"].take(np.unique(self.steps["group"], return_index=True)[1]).to_pylist()

    def groups(self) -> Iterator[StoredGroup]:
        """The groups in their order. Each is built only when it is asked for."""
        for group in np.unique(self.steps["group"]).tolist():
            steps = self.steps.filter(pc.equal(self.steps["group"], group))
            members = groupby(steps.to_pylist(), key=lambda row: row["member"])
            distance, mask, credit, note, prior, advantage = (
                steps[name].to_numpy() for name in ("distance", "mask", "credit", "note", "prior", "advantage")
            )
            yield StoredGroup(
                [self._episode([*rows]) for _, rows in members],
                Estimates(distance, mask, credit, note.astype(str)),
                prior,
                advantage,
                is_format_1=bool(steps["reward"].null_count),
            )

    def _episode(self, rows: list[Json]) -> Episode:
        steps = [
            Step(
                observation=row["observation"],
                state=(),
                prompt=NO_REPLY.ids,
                reply=NO_REPLY,
                text=row["reply"],
                action=row["action"],
                malformed=row["malformed"],
                admissible=row["admissible"],
                version=0,
                actions=tuple(row["actions"]),
                key=row["key"] or "",
                reward=row["reward"] or 0.0,
            )
            for row in rows
        ]
        last = rows[-1]
        final = last["final"] or {"actions": (), "key": ""}
        return Episode(
            Assignment(last["task"], self.number, last["group"], last["member"], seed=0, temperature=0),
            steps,
            last["ending"],
            last["next_observation"],
            last["score"],
            last["task_type"],
            goal=last["goal"] or "",
            final=StateView(actions=tuple(final["actions"]), key=final["key"]),
        )


class StoredRun:
    """A run folder's config and metrics, read once, and its training rounds on demand."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self.config, self.played = folder.required_config(), folder.played("train")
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
            if key.startswith(("algorithm.", "credit.", "estimator."))
        }
        if not earlier:
            return self.config
        options = {f"algorithm.options.{key}": value for key, value in self.config.algorithm.options.items()}
        # An option that a resume added has None as its earlier value, and must go so that its default applies.
        kept = {key: value for key, value in (options | earlier).items() if value is not None or ".options." not in key}
        bare = self.config.algorithm.model_copy(update={"options": {}})
        return with_settings(self.config.model_copy(update={"algorithm": bare}), kept)
