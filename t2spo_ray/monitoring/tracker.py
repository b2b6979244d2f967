"""Times a round's phases, and sends its metrics to the run folder, wandb and the terminal."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa

from t2spo_ray.monitoring.metrics import warnings
from t2spo_ray.monitoring.terminal import Terminal
from t2spo_ray.monitoring.wandb_log import WandbLog
from t2spo_ray.runs.folder import RunFolder
from t2spo_ray.types import Metrics


class Tracker:
    """The one place that a round's metrics go to."""

    def __init__(self, run: RunFolder, wandb: WandbLog, terminal: Terminal) -> None:
        self._run = run
        self._wandb = wandb
        self._terminal = terminal
        self._warned: set[str] = set()
        self.times: Metrics = {}
        """The latest duration of each phase."""
        self.episodes: pa.Table | None = None
        """The stored steps for wandb's table of episodes, which is logged with the next round."""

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
        self._terminal.round(round, metrics)
        found = warnings(metrics)
        for key in sorted(found.keys() - self._warned):
            self._terminal.warn(found[key])
        self._warned |= found.keys()
        if skipped := metrics.get("policy/skipped_steps"):
            self._terminal.warn(
                f"round {round} skipped {skipped} optimizer steps whose loss or gradient was not finite"
            )
