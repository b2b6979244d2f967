"""Advantages and step credit for the episodes of any trainer."""

import gc
import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from t2spo_ray.config import Config, EstimatorConfig
from t2spo_ray.config.loading import load_config
from t2spo_ray.errors import ConfigError, DataError
from t2spo_ray.method.memory import OWN_STATE, Memory, require_no_learner
from t2spo_ray.method.registry import refuse_ignored_keys, resolved
from t2spo_ray.method.trajectory import Trajectory, as_episodes
from t2spo_ray.types import Episode, Floats, Metrics, by_episode

FORMAT = 3
STATE = "algorithm.json"
TRAINER_ONLY = {
    "estimator": ("cpus", "threads", "resources", "seed_episodes"),
    "algorithm": (
        "loss",
        "loss_mean",
        "clip",
        "clip_high",
        "dual_clip",
        "kl",
        "entropy",
        "importance_cap",
        "malformed_penalty",
        "ppo",
    ),
}
"""Keys that only our own trainer could act on."""


def make_algorithm(name: str, overrides: Sequence[str] = ()) -> "StandaloneAlgorithm":
    """An algorithm that needs no critic, for use in any trainer.

    `overrides` are `key=value` texts as on the command line, for keys of `algorithm`, `credit` and `estimator`.
    """
    if isinstance(overrides, str):
        raise ConfigError(f"overrides must be a list of key=value texts, such as [{overrides!r}]")
    config = load_config(None, [*overrides, f"algorithm.name={name}"])
    if others := [
        each for each in overrides if not each.strip().startswith(("algorithm", "credit", "estimator", "env.window"))
    ]:
        raise ConfigError(f"{others[0]} is a setting of `t2spo train`, and would have no effect here. Remove it")
    return StandaloneAlgorithm(config)


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """A batch is many small objects with no cycles. Scanning them again and again would double a large one's time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class StandaloneAlgorithm:
    """An algorithm with its estimator, which keeps the history between calls. `make_algorithm` makes one."""

    def __init__(self, config: Config) -> None:
        _refuse_trainer_keys(config)
        refuse_ignored_keys(config)
        require_no_learner(config)
        self.config = config
        self.metrics: Metrics = {}
        """Those of the last batch, under `algorithm/` and `estimator/`."""
        self._memory = Memory(config, _device(config.estimator))
        self._estimator_config = resolved(config).estimator
        self._round = 0
        self._texts = 0
        """How many texts describe a state, once that is known."""

    @_no_garbage_collection()
    def advantages(self, batch: Sequence[Trajectory]) -> list[Floats]:
        """Each step's advantage, as an array for each trajectory. Call it once a round, with all its episodes."""
        batch = [*batch]
        episodes = self._episodes(batch, self._round + 1)
        self._round += 1
        if not episodes:
            return []
        advantages, _, self.metrics = self._memory.credit(episodes, {"hidden": self._features(batch)})
        if advantages.per_token is not None:
            raise ConfigError(f"{self.config.algorithm.name} gives advantages by token, and a Trajectory has no tokens")
        return by_episode(advantages.per_step, episodes)

    def seed(self, batch: Sequence[Trajectory]) -> None:
        """Start the history from earlier episodes, without scoring them."""
        if not self._memory.estimator:
            raise ConfigError(f"{self.config.algorithm.name} has no history to seed")
        if episodes := self._episodes(batch, 0):
            self._memory.estimator.seed(episodes, self._features(batch))

    def save(self, folder: str | Path) -> None:
        """Write all that later calls depend on into a folder, beside your trainer's checkpoint."""
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=folder) as draft:
            self._memory.save(Path(draft))
            state = {"format": FORMAT, "round": self._round, "texts": self._texts, "settings": self._settings()}
            Path(draft, STATE).write_text(json.dumps(state))
            shutil.rmtree(folder / OWN_STATE, ignore_errors=True)
            for file in Path(draft).iterdir():
                file.replace(folder / file.name)

    def restore(self, folder: str | Path) -> None:
        """Go on from what `save` wrote. The algorithm and the features must be the same."""
        try:
            state = json.loads(Path(folder, STATE).read_bytes())
            if state["format"] not in range(1, FORMAT + 1):
                raise DataError(f"{folder} has format {state['format']}, and this release reads up to {FORMAT}")
            saved = state["settings"]
            round = state["round"]
            texts = state["texts"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise DataError(f"{folder} holds no saved algorithm: {error!r}") from error
        if changed := [key for key, value in self._settings().items() if saved.get(key) != value]:
            raise ConfigError(f"{folder} was saved with {changed[0]}={saved.get(changed[0])}. Use that again")
        self._memory.restore(Path(folder))
        self._round = round
        self._texts = texts

    def _features(self, batch: Sequence[Trajectory]) -> Floats | None:
        """The trajectories' features as one array, if they have any and an estimator reads them."""
        given = [np.asarray(each.features, np.float32) for each in batch if each.features is not None]
        if not self._memory.estimator or not (given or self.config.estimator.features == "hidden"):
            return None
        if self._estimator_config.features != "hidden":
            raise ConfigError("Trajectory.features is read only with estimator.features=hidden. Set that")
        if len(given) != len(batch) or len({each.shape[1] for each in given}) > 1:
            raise ValueError("all trajectories of a batch must have features, of one width")
        return np.concatenate(given)

    def _settings(self) -> dict[str, object]:
        """The settings that give the history its meaning."""
        estimator = self.config.estimator.model_dump(mode="json", include={"features", "encoder", "state_fields"})
        algorithm = self.config.algorithm.model_dump(mode="json", include={"name", "feedback"})
        return {f"algorithm.{key}": each for key, each in algorithm.items()} | {
            f"estimator.{key}": each for key, each in estimator.items()
        }

    def _episodes(self, batch: Sequence[Trajectory], round: int) -> list[Episode]:
        """The trajectories as a round's episodes. Their states must keep one shape."""
        fields = self.config.estimator.state_fields
        batch = [*batch]
        if fields != EstimatorConfig().state_fields and any(each.states is not None for each in batch):
            raise ConfigError("estimator.state_fields and Trajectory.states both describe the states. Give only one")
        episodes = as_episodes(batch, round, fields, self.config.env.window)
        counts = {self._texts, *(len(step.state) for each in episodes for step in each.steps)} - {0}
        if len(counts) > 1:
            raise ValueError(f"every state must have the same number of texts, not {sorted(counts)}")
        self._texts = max(counts, default=0)
        return episodes


def _refuse_trainer_keys(config: Config) -> None:
    for name, keys in TRAINER_ONLY.items():
        section = getattr(config, name)
        default = getattr(Config(), name)
        if key := next((key for key in keys if getattr(section, key) != getattr(default, key)), None):
            instead = ", and give those episodes to make_algorithm(...).seed" if key == "seed_episodes" else ""
            raise ConfigError(
                f"{name}.{key} is a setting of `t2spo train`, and would have no effect here. Remove it{instead}"
            )


def _device(config: EstimatorConfig) -> str:
    if not config.gpus:
        return "cpu"
    import torch

    if not torch.cuda.is_available():
        raise ConfigError("estimator.gpus is set, and this machine has no GPU that torch can use. Set it to 0")
    return "cuda"
