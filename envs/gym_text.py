"""The adapter for Gymnasium-style environments whose observations and actions are text."""

from collections.abc import Mapping
from typing import Any, ClassVar

from envs.checked import is_metric, stated_success
from envs.protocol import Observation
from t2spo_ray.errors import ConfigError


class GymText:
    """A Gymnasium environment as an `Env`.

    A task is a seed for `reset`. A subclass passes its environment in, and overrides what differs.

    class MyGame(GymText):
        def __init__(self):
            super().__init__(gymnasium.make("MyGame-v0"))
    """

    blocking = False
    seeds: ClassVar[Mapping[str, range]] = {"test": range(128), "valid": range(128, 256), "train": range(256, 10_000)}

    def __init__(self, env: Any) -> None:
        self.env = env

    def tasks(self, split: str) -> list[str]:
        if split not in self.seeds:
            raise ConfigError(f"There is no split {split!r}. Choose one of: {', '.join(self.seeds)}.")
        return [str(seed) for seed in self.seeds[split]]

    def reset(self, task: str) -> Observation:
        observation, info = self.env.reset(seed=int(task))
        return Observation(self._shown(observation, info), self.actions(info))

    def step(self, action: str) -> Observation:
        observation, reward, terminated, truncated, info = self.env.step(action)
        done = bool(terminated or truncated)
        stated = self.success(reward, info) if terminated else stated_success(info)
        success = None if stated is None else done and bool(stated)
        cut = bool(truncated and not terminated)
        numbers = dict(item for item in info.items() if is_metric(*item))
        text = self.text(observation) if done else self._shown(observation, info)
        return Observation(text, self.actions(info), float(reward), done, success, cut, numbers)

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()

    def text(self, observation: Any) -> str:
        """An observation as text."""
        return observation

    def actions(self, info: Mapping[str, Any]) -> list[str]:
        """The admissible commands in an `info`."""
        return list(info.get("actions", ()))

    def success(self, reward: float, info: Mapping[str, Any]) -> bool | None:
        """Whether a terminated episode is a success, given its last reward and `info`. None if the game never says."""
        return stated_success(info)

    def _shown(self, observation: Any, info: Mapping[str, Any]) -> str:
        """The text of an observation that is to be answered."""
        return self.text(observation)
