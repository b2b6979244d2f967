"""ALFWorld's text games, from files or generated, on the native engine or on the real package."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from envs.alfworld.data import default_folder
from envs.alfworld.files import GameFiles
from envs.alfworld.generator import GeneratedGames
from envs.alfworld.native import Episode
from envs.alfworld.pool import RemoteEpisode, shared_pool
from envs.protocol import Observation
from t2spo_ray.config import GENERATED, GeneratorConfig
from t2spo_ray.errors import ConfigError
from t2spo_ray.packages import require_extra

__all__ = ["AlfWorld"]


class AlfWorld:
    """Plays one ALFWorld episode at a time. Cheap to make: games and workers are shared within a process.

    Args:
        data: `json_2.1.1`, a folder or archive that holds it, or the string "generated".
            Unset: `ALFWORLD_DATA`, or where `t2spo data` puts the games.
        engine: "native" for the built-in engine, "textworld" for the real package.
        generator: what to generate, when `data` is "generated".
        processes: how many worker processes run the real package.
    """

    def __init__(
        self,
        data: str | Path | None = None,
        engine: Literal["native", "textworld"] = "native",
        generator: GeneratorConfig | None = None,
        processes: int = 2,
    ) -> None:
        if engine not in ("native", "textworld"):
            raise ConfigError(f"Unknown ALFWorld engine {engine!r}. Set env.engine to native or textworld.")
        if processes < 1:
            raise ConfigError(f"env.processes is {processes}. Set it to 1 or more.")
        self.blocking = engine == "textworld"
        if self.blocking:
            require_extra("env.engine=textworld", "textworld", "alfworld", "textworld", "fast_downward")
        data = data or default_folder()
        self._games = GeneratedGames(generator or GeneratorConfig()) if data == GENERATED else GameFiles(data)
        self._engine = engine
        self._processes = processes
        self._episode: Episode | RemoteEpisode | None = None

    def tasks(self, split: str) -> Sequence[str]:
        return self._games.tasks(split)

    def check(self, split: str) -> None:
        """Reads every game of a split, and raises `DataError` for the first bad one."""
        read = self._games.game if self._engine == "native" else self._games.document
        for task in self.tasks(split):
            read(task)

    def reset(self, task: str) -> Observation:
        self.close()
        if self._engine == "native":
            self._episode = Episode(self._games.game(task))
        else:
            self._episode = shared_pool(self._processes).start(self._games.document(task), self._games.origin(task))
        return self._episode.intro()

    def step(self, action: str) -> Observation:
        if self._episode is None:
            raise RuntimeError("No ALFWorld episode is running: call reset(task) before step(action).")
        return self._episode.step(action)

    def close(self) -> None:
        """Ends the episode. A later `reset` starts another."""
        episode = self._episode
        self._episode = None
        if isinstance(episode, RemoteEpisode):
            episode.close()
