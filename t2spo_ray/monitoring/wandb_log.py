"""Logs to wandb. It never asks for a login, and training never waits for it or fails with it."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Literal, Self

import pyarrow as pa
import wandb
from PIL.ImageOps import contain

from t2spo_ray.config import Config, WandbConfig
from t2spo_ray.errors import ConfigError
from t2spo_ray.monitoring.episode_table import COLUMNS, captioned_images, table_rows
from t2spo_ray.runs.folder import RunFolder
from t2spo_ray.types import Metrics

Mode = Literal["online", "offline", "disabled"]
Line = tuple[Metrics, pa.Table | None]
LOGGED = "wandb/last-round"
IMAGE_SIZE = (384, 384)
TIMEOUT_SECONDS = 60
"""How long wandb gets to connect, after which it logs offline, and to upload what is left at the end."""


def wandb_mode(config: WandbConfig) -> Mode:
    """The mode to log in: `wandb.mode`, with `auto` resolved."""
    asked = (os.environ.get("WANDB_MODE") or "auto") if config.mode == "auto" else config.mode
    if asked in ("offline", "dryrun"):
        return "offline"
    if asked == "disabled":
        return "disabled"
    if asked not in ("auto", "online"):
        raise ConfigError(f"WANDB_MODE is {asked!r}. Set it to online, offline or disabled, or unset it")
    if has_key():
        return "online"
    if asked == "online":
        raise ConfigError("wandb.mode is online, but there is no key. Set WANDB_API_KEY, or wandb.mode=offline")
    return "offline"


def has_key() -> bool:
    """Whether wandb has a key. One from a file or a secret often ends in a newline, which is no part of it."""
    if "WANDB_API_KEY" in os.environ:
        os.environ["WANDB_API_KEY"] = os.environ["WANDB_API_KEY"].strip()
    try:
        return bool(wandb.login(prompt=False, verify=False))
    except (wandb.Error, ValueError) as error:
        raise ConfigError(f"wandb refuses the key: {error}\nCorrect WANDB_API_KEY, or set wandb.mode=offline") from None


class WandbLog:
    """A wandb run, as a context. A thread of its own makes every call, so that training never waits."""

    def __init__(self, config: Config, run: RunFolder, mode: Mode, id: str, warn: Callable[[str], None]) -> None:
        self._config = config
        self._run = run
        self._mode = mode
        self._id = id
        self._warn = warn
        self._lines: SimpleQueue[Line | None] = SimpleQueue()
        self._exit_code = 0
        self._thread = threading.Thread(target=self._serve, daemon=True)

    def log(self, metrics: Metrics, episodes: pa.Table | None = None) -> None:
        """Queue a round's metrics and the stored steps to make its table of episodes from."""
        self._lines.put((metrics, episodes))

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self._exit_code = 1 if failure else 0
        self._lines.put(None)
        self._thread.join(3 * TIMEOUT_SECONDS)

    def _serve(self) -> None:
        taken: list[Line | None] = []
        try:
            while None not in taken:
                taken = []
                logged = int(self._run.store.read(LOGGED) or -1)
                with self._run.store.writing("") as folder:
                    try:
                        self._send(folder, taken, logged)
                    except Exception:  # `ray job stop` ends wandb's own process, with all that it had not written
                        _end_service()
                        self._send(folder, taken, logged)
        except Exception as error:
            self._warn(f"wandb failed, and gets no more from this job; metrics.jsonl has every round: {error}")

    def _send(self, folder: Path, taken: list[Line | None], logged: int) -> None:
        """Log the lines in `taken`, and then those from the queue, which are added to it.

        An offline log that belongs in S3 ends with each checkpoint, since only a finished one is whole on the disk.
        """
        run = self._start(folder)
        for number in count():
            if number == len(taken):
                taken.append(self._lines.get())
            line = taken[number]
            if line is None:
                break
            metrics, episodes = line
            taken[number] = metrics, None  # or the driver would grow
            round = int(metrics["round"])
            # Online, wandb knows its last step. Offline, `wandb sync` would send a round that is played again twice.
            if round >= (logged + 1 if run.offline else run.step):
                run.log(metrics | self._tables(run, episodes, round), step=round, commit=True)
                if run.offline:
                    (folder / LOGGED).write_text(str(round))
            if run.offline and "time/checkpoint" in metrics and "://" in str(self._run):
                time.sleep(1)  # wandb names a log by the second in which it began
                break
        run.finish(exit_code=self._exit_code)

    def _start(self, folder: Path) -> Any:
        try:
            return self._init(folder, self._mode)
        except wandb.Error as error:
            if self._mode != "online":
                raise
            self._warn(f"wandb is logging offline; upload that later with `wandb sync`. Going online failed: {error}")
            _end_service()  # which still holds the id
            self._mode = "offline"
            return self._init(folder, "offline")

    def _init(self, folder: Path, mode: Mode) -> Any:
        settings = self._config.wandb
        timeouts = {"init_timeout": TIMEOUT_SECONDS, "finish_timeout": TIMEOUT_SECONDS}
        return wandb.init(
            mode=mode,
            id=self._id,
            resume="allow" if mode == "online" else None,
            dir=folder,
            project=settings.project,
            entity=settings.entity,
            name=settings.name or self._run.name,
            config=self._config.model_dump(mode="json"),
            allow_val_change=True,
            settings=wandb.Settings(console="off", quiet=True, silent=mode != "online", **timeouts),
        )

    def _tables(self, run: Any, steps: pa.Table | None, round: int) -> dict[str, object]:
        """The round's table of episodes and their images, by their names in wandb, if there are any."""
        if not steps or self._mode == "disabled":
            return {}
        table = wandb.Table(COLUMNS, table_rows(steps))
        if run.offline:
            # An unbound table also becomes an artifact, which `wandb sync` looks for at a path on this machine.
            table.bind_to_run(run, "episodes", round)
        # Not in the table, which could then only be logged as an artifact.
        images = [
            wandb.Image(contain(picture.image(), IMAGE_SIZE), caption=caption)
            for picture, caption in captioned_images(steps)[: wandb.Image.MAX_ITEMS]
        ]
        return {"episodes": table} | ({"images": images} if images else {})


def _end_service() -> None:
    with suppress(Exception, SystemExit):  # wandb raises either if its process is already gone
        wandb.teardown()
