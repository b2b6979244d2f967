"""The released form of `Trainer`. It cannot be an alias: its field `run` has the name of the trainer's method."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

from actors.backends.protocol import Backend
from actors.driver.trainer import Trainer
from t2spo_ray.config import Config
from t2spo_ray.monitoring.terminal import Terminal
from t2spo_ray.monitoring.tracker import Tracker
from t2spo_ray.runs.folder import Progress, RunFolder


@dataclass
class Loop:
    """A `Trainer`'s fields, in its order."""

    team: Backend[Any]
    tasks: Sequence[str]
    held_out: Sequence[str]
    config: Config
    run: RunFolder
    tracker: Tracker
    display: Terminal
    wandb_id: str
    trained: Progress = Progress()  # noqa: RUF009
    saved: int = 0

    def finish(self) -> None:
        """Train to the last round."""
        trainer: Trainer[Any] = Trainer(*(getattr(self, field.name) for field in fields(self)))
        try:
            trainer.run()
        finally:
            self.trained, self.saved = trainer.trained, trainer.saved
