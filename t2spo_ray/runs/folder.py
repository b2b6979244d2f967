"""The folder that holds everything a run leaves behind."""

import json
import re
import secrets
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

from t2spo_ray.config import Config
from t2spo_ray.config.loading import dump_config, parse_config
from t2spo_ray.errors import ConfigError, DataError, StorageError
from t2spo_ray.runs.schedule import SamplerState
from t2spo_ray.runs.store import LOCK, open_store
from t2spo_ray.types import Metrics

FORMAT = 1
CHECKPOINT_FORMAT = 2
MANIFEST = "manifest.json"
CONFIG = "config.yaml"
METRICS = "metrics.jsonl"
SCALE = "scale.json"
WARMSTART = "warmstart"
MARKER = "t2spo.json"
ENVIRONMENTS = "environments.json"
SAVED = ".saved"
"""An empty file, which says that the run has had a checkpoint."""
OUR_NAMES = {"episodes": r"(?:train|eval)-(\d{6,})\.parquet", "checkpoints": r"round-(\d{6,})"}
"""By folder, the names that a run writes, with their round. Any other file there is the user's."""
EVALUATION_KEYS = {"eval.split", "eval.samples", "eval.temperature"}
EVALUATION = "evaluation"
"""The entry in the manifest of a folder that `t2spo eval` wrote."""

Manifest = dict[str, Any]
Result = tuple[float, float]


def unique_name() -> str:
    """A name for a new folder: the date, the time and a random ending, since jobs may start in the same second."""
    return f"{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(3)}"


def result(metrics: Metrics) -> Result:
    """What evaluations are ranked by: their success, and then their score."""
    return metrics.get("eval/success", 0), metrics["eval/score"]


@dataclass(frozen=True)
class Progress:
    """How far a run is: what a checkpoint holds besides the learner's and the memory's files."""

    round: int = 0
    metrics: Metrics = field(default_factory=dict)
    """That round's training metrics. They are logged only after its evaluation, so a resume may have to log them."""
    wandb_id: str | None = None
    sampler: SamplerState | None = None


class RunFolder:
    """A run's config, manifest, metrics, episodes and checkpoints, on disk or in S3."""

    def __init__(self, location: str | Path) -> None:
        self.store = open_store(location)

    def __str__(self) -> str:
        return self.store.location

    @property
    def name(self) -> str:
        """The last part of the folder's path."""
        return str(self).rpartition("/")[2]

    def episodes(self, phase: str, round: int) -> str:
        """The name of a round's episode file. `phase` is `train` or `eval`."""
        return f"episodes/{phase}-{round:06d}.parquet"

    def played(self, phase: str) -> list[int]:
        """The rounds that have an episode file."""
        names = self.store.names("episodes")
        return [int(match[1]) for name in names if (match := re.fullmatch(rf"{phase}-(\d{{6,}})\.parquet", name))]

    def episode_file(self, phase: str, round: int) -> tuple[bytes, str]:
        """The content and the full name of a round's episode file."""
        name = self.episodes(phase, round)
        return self.store.read(name) or b"", f"{self}/{name}"

    def checkpoint(self, round: int) -> str:
        """The name of a round's checkpoint."""
        return f"checkpoints/round-{round:06d}"

    def require_unused(self) -> None:
        """Refuse a folder that has anything in it, unless that is `leftovers`."""
        taken = Path(str(self)).is_file() or {*self.store.names()} - {LOCK, self.store.draft(MANIFEST)}
        if taken and not self.leftovers():
            how = "go on with run.resume=true, or choose" if MANIFEST in self.store.names() else "choose"
            raise ConfigError(f"run.dir: {self} already exists, and is never overwritten: {how} a new folder")

    def leftovers(self) -> list[str]:
        """The files of a run that ended before it had made anything, as in a failed warm start. Else an empty list."""
        manifest = None if Path(str(self)).is_file() else self.manifest()
        if not manifest or self.progress(WARMSTART):
            return []
        ours = [self.store.draft(WARMSTART), *manifest.get("sources", ()), CONFIG, MANIFEST]
        return ours if {*self.store.names()} <= {LOCK, *ours} else []

    def describe(self, config: Config, manifest: Mapping[str, object]) -> None:
        """Write the manifest and the config. The manifest goes first, since it marks the folder as a run's."""
        self.store.write(MANIFEST, _encode({"format": FORMAT, **manifest}))
        self.store.write(CONFIG, dump_config(config))

    def manifest(self) -> Manifest | None:
        """The manifest, or None if this is no run's folder."""
        return self._versioned(MANIFEST, FORMAT)

    def config(self) -> Config | None:
        """The saved config, or None if there is none."""
        content = self.store.read(CONFIG)
        return None if content is None else parse_config(content, f"{self}/{CONFIG}")

    def required_config(self) -> Config:
        """The saved config. A folder that is no run's is refused."""
        if self.manifest() is None or (config := self.config()) is None:
            raise ConfigError(f"{self} is not a run folder: it has no {MANIFEST} and {CONFIG}")
        return config

    def metrics(self) -> list[Metrics]:
        """The logged metrics of each round. A last line with no end is unfinished, and is left out."""
        with self._parsing(METRICS):
            return [json.loads(line) for line in (self.store.read(METRICS) or b"").split(b"\n")[:-1]]

    def append_metrics(self, metrics: Metrics) -> None:
        self.store.append(METRICS, json.dumps(metrics, allow_nan=False).encode() + b"\n")

    @contextmanager
    def new_checkpoint(self, folder: str, progress: Progress) -> Iterator[str]:
        """A context that gives the name of a draft to fill, from any node, and publishes it as `folder` at the end."""
        draft = self.store.draft(folder)
        self.store.remove(draft)
        try:
            yield draft
        except StorageError:
            with suppress(StorageError):
                self.store.remove(draft)  # on a full disk, that makes room
            raise
        self.store.publish(folder, MARKER, _encode({"format": CHECKPOINT_FORMAT, **asdict(progress)}))
        if progress.round:
            self.store.write(SAVED, b"")

    def progress(self, folder: str) -> Progress | None:
        """What a checkpoint records of the run, or None unless the folder is a whole checkpoint."""
        marker = self._versioned(f"{folder}/{MARKER}", CHECKPOINT_FORMAT)
        if not marker:
            return None
        sampler = SamplerState(**marker["sampler"]) if marker.get("sampler") else None
        return Progress(marker["round"], marker["metrics"], marker["wandb_id"], sampler)

    def environments(self, checkpoint: str) -> dict[str, Any]:
        """What a checkpoint records of the environments: what they give, their held-out prompts and their files."""
        with self._parsing(name := f"{checkpoint}/memory/{ENVIRONMENTS}"):
            return json.loads(self.store.read(name) or "{}")

    def latest(self) -> Progress:
        """The progress of the last whole checkpoint, or of round 0, which needs none."""
        whole = filter(None, (self.progress(self.checkpoint(round)) for round in reversed(self.checkpoints())))
        return next(whole, Progress())

    def results(self) -> dict[int, Result]:
        """By round, the results that can be compared: those since a resume last changed how the run evaluates."""
        resumes = (self.manifest() or {}).get("resumes", ())
        since = max((job["round"] for job in resumes if EVALUATION_KEYS & {*job.get("changes", ())}), default=-1)
        lines = [line for line in self.metrics() if line["round"] > since and "eval/score" in line]
        return {int(line["round"]): result(line) for line in lines}

    def best(self, saved: Collection[int] | None = None) -> int | None:
        """The round with the best result, of round 0 and the `saved` or all checkpoints; of equal ones, the latest."""
        saved = self.whole_checkpoints() if saved is None else saved
        ranked = [(each, round) for round, each in self.results().items() if not round or round in saved]
        return max(ranked)[1] if ranked else None

    def is_out_of_patience(self, patience: int | None) -> bool:
        """Whether the last `patience` evaluations had no new best."""
        results = [*self.results().values()] if patience else []
        return bool(patience and results and results.index(max(results)) < len(results) - patience)

    def prune(self, keep: int) -> None:
        """Remove all but the newest `keep` checkpoints, the best, and the newest that skipped no optimizer step."""
        whole = self.whole_checkpoints()
        sound = [round for round, progress in whole.items() if not progress.metrics.get("policy/skipped_steps")]
        for round in sorted({*self.checkpoints()[:-keep]} - {*sound[-1:], self.best(whole)}):
            self.store.remove(f"{self.checkpoint(round)}/{MARKER}")
            self.store.remove(self.checkpoint(round))

    def lacks_its_checkpoints(self) -> bool:
        """Whether the run has saved a checkpoint and now has none, so that a resume would erase all its rounds."""
        saved = self.store.read(SAVED) is not None or any("time/checkpoint" in line for line in self.metrics())
        return saved and not self.latest().round

    def rewind(self, round: int) -> bool:
        """Drop what came after a checkpoint, as it will be played again. Returns whether that round is logged."""
        for folder, ours in OUR_NAMES.items():
            for name in self.store.names(folder):
                match = re.fullmatch(ours, name) or re.fullmatch(rf"\.{ours}\.partial", name)
                if match and int(match[1]) > round:
                    self.store.remove(f"{folder}/{name}")
        content = self.store.read(METRICS) or b""
        lines = content.split(b"\n")[:-1]  # a last line with no end was cut short
        with self._parsing(METRICS):
            kept = {number: line for line in lines if (number := json.loads(line)["round"]) <= round}
        rest = b"".join(line + b"\n" for line in kept.values())
        if rest != content:
            self.store.write(METRICS, rest)
        return round in kept

    def ask_for_workers(self, workers: int) -> None:
        """Ask the running job for this many rollout workers."""
        config = self.required_config()
        if not self.store.in_use():
            raise ConfigError(f"no job is running in {self}. Go on with run.resume=true rollout.workers={workers}")
        if config.run.shared_gpu or not config.run.ray:
            raise ConfigError(f"{self} has run.shared_gpu=true or run.ray=false, which fix the number of workers")
        self.store.write(SCALE, _encode({"workers": workers}))

    def workers_asked_for(self) -> int | None:
        """The number that `ask_for_workers` left, if any."""
        with self._parsing(SCALE):
            content = self.store.read(SCALE)
            return int(json.loads(content)["workers"]) if content else None

    def checkpoints(self) -> list[int]:
        """The rounds that have a checkpoint's folder, in order."""
        return sorted(
            int(name[6:]) for name in self.store.names("checkpoints") if re.fullmatch(OUR_NAMES["checkpoints"], name)
        )

    def whole_checkpoints(self) -> dict[int, Progress]:
        """By round, the checkpoints that were written to their end."""
        return {round: found for round in self.checkpoints() if (found := self.progress(self.checkpoint(round)))}

    def _versioned(self, name: str, format: int) -> dict[str, Any] | None:
        content = self.store.read(name)
        if content is None:
            return None
        with self._parsing(name):
            found = json.loads(content)
            if found["format"] not in range(1, format + 1):
                raise DataError(f"{self}/{name} has format {found['format']}, and this release reads up to {format}")
        return found

    @contextmanager
    def _parsing(self, name: str) -> Iterator[None]:
        try:
            yield
        except (ValueError, KeyError, TypeError) as error:
            raise DataError(f"{self}/{name} is damaged: {error!r}") from error


def _encode(content: Mapping[str, object]) -> bytes:
    return json.dumps(content, indent=2).encode() + b"\n"
