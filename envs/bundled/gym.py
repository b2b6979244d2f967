"""The adapter for Gymnasium's environments with discrete actions: `env.name=gym:ID`."""

from typing import Any

from envs.checked import is_metric
from envs.gym_text import GymText
from envs.protocol import Observation
from t2spo_ray.errors import ConfigError
from t2spo_ray.packages import require_extra

MINIGRID = ("MiniGrid-", "BabyAI-")


class Gym:
    """A Gymnasium environment by its id, as text or as a picture. A task is a seed for its `reset`.

    `goal` states the task, and `actions` names the actions in their order. The other options go to `gymnasium.make`.
    """

    seeds = GymText.seeds
    tasks = GymText.tasks

    def __init__(self, id: str, goal: str = "", actions: list[str] | None = None, **options: Any) -> None:
        package = "minigrid" if id.startswith(MINIGRID) else "gymnasium"
        require_extra(f"env.name=gym:{id}", "gym", package)
        from envs.bundled.narrators import narrator_for

        self._narrator = narrator_for(f"minigrid:{id}" if package == "minigrid" else id, options)
        self._names = [*map(str, actions or self._narrator.names)]
        self._goal = goal
        if len({*self._names}) != len(self._narrator.names):
            raise ConfigError(f"env.options.actions must have {len(self._narrator.names)} different names for {id}")

    def reset(self, task: str) -> Observation:
        self._seen, self._info = self._narrator.reset(int(task))
        goal = self._goal or self._narrator.goal(self._seen)
        return self._shown(goal=goal)

    def step(self, action: str) -> Observation:
        narrator = self._narrator
        if action not in self._names:
            return self._shown("That is no action. ", rejected=True)
        number = narrator.first_action + self._names.index(action)
        self._seen, reward, terminated, truncated, self._info = narrator.env.step(number)
        return self._shown(
            reward=float(reward),
            done=bool(terminated or truncated),
            success=narrator.success(bool(terminated), float(reward), self._info),
            truncated=bool(truncated and not terminated),
            info=dict(item for item in self._info.items() if is_metric(*item)),
        )

    def close(self) -> None:
        self._narrator.env.close()

    def _shown(self, note: str = "", **fields: Any) -> Observation:
        """The present state. A picture comes with no words, which would give away what is to be seen in it."""
        narrator = self._narrator
        actions = [name for name, allowed in zip(self._names, narrator.mask(self._info), strict=True) if allowed]
        if (picture := narrator.picture(self._seen)) is None:
            return Observation(note + narrator.text(self._seen), actions, **fields)
        return Observation(note.strip(), actions, images=[picture], **fields)
