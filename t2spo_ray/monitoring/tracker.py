"""Times a round's phases, and sends its metrics to the run folder, wandb, TensorBoard and the terminal."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import pyarrow as pa

from t2spo_ray.config import Config
from t2spo_ray.method.registry import algorithm_needs
from t2spo_ray.monitoring.forecast import time_left
from t2spo_ray.monitoring.metrics import warnings
from t2spo_ray.monitoring.terminal import Terminal
from t2spo_ray.monitoring.wandb_log import WandbLog
from t2spo_ray.runs.folder import RunFolder
from t2spo_ray.types import Metrics

if TYPE_CHECKING:
    from t2spo_ray.monitoring.tensorboard_log import TensorBoardLog


class Tracker:
    """The one place that a round's metrics go to."""

    def __init__(self, run: RunFolder, wandb: WandbLog, terminal: Terminal, config: Config) -> None:
        self._config = config
        self._tensorboard: TensorBoardLog | None = None
        self._run = run
        self._wandb = wandb
        self._terminal = terminal
        self._warned = {"eval/tied_groups", "eval/malformed", "eval/reply_cut"}  # training's say the same
        if config.teacher.name or algorithm_needs(config).critic:  # with which a group that ties still teaches
            self._warned.add("train/tied_groups")
        self.times: Metrics = {}
        """The latest duration of each phase."""
        self.episodes: pa.Table | None = None
        """The stored steps for wandb's table of episodes, which is logged with the next round."""

    def rewind(self, round: int) -> bool:
        """Drop what came after a checkpoint. Returns whether that round is logged."""
        is_logged = self._run.rewind(round)
        if self._config.run.tensorboard:
            from t2spo_ray.monitoring.tensorboard_log import TensorBoardLog

            self._tensorboard = TensorBoardLog(self._run)
        return is_logged

    @contextmanager
    def phase(self, name: str, metrics: Metrics) -> Iterator[None]:
        """A context that records its duration in `metrics`, as `time/NAME`."""
        self._terminal.phase(name)
        began = time.perf_counter()
        yield
        metrics[f"time/{name}"] = self.times[f"time/{name}"] = time.perf_counter() - began

    def log(self, round: int, metrics: Metrics) -> None:
        """Record a finished round, and print each kind of warning once."""
        seconds = sum(value for key, value in metrics.items() if key.startswith("time/"))
        metrics = {"round": round, **metrics, "time/round": seconds}
        self._run.append_metrics(metrics)
        self._wandb.log(metrics, self.episodes)
        self.episodes = None
        if self._tensorboard:
            self._tensorboard.log(metrics)
        left = time_left(round, self.times, self._config) if "time/broadcast" in self.times else ""
        self._terminal.round(round, metrics, left)
        found = warnings(metrics)
        for key in sorted(found.keys() - self._warned):
            self._terminal.warn(found[key])
        self._warned |= found.keys()
        if skipped := metrics.get("policy/skipped_steps"):
            self._terminal.warn(
                f"round {round} skipped {skipped} optimizer steps whose loss or gradient was not finite"
            )
