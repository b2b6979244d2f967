"""The adapter for GEM's environments (the `gem-llm` package)."""

from importlib.util import find_spec
from typing import Any

from envs.gym_text import GymText
from t2spo_ray.errors import ConfigError


class Gem(GymText):
    """A GEM environment by its id. The other options go to `gem.make`."""

    def __init__(self, id: str, **options: Any) -> None:
        if not find_spec("gem"):
            raise ConfigError(f"env.name=gem:{id} needs the gem-llm package. Install the `gem` extra on every node")
        import gem

        super().__init__(_WithSuffix(gem.make(id, **options)))


class _WithSuffix:
    """Adds to each observation what GEM keeps apart from it: the board, or the request for the next move."""

    def __init__(self, env: Any) -> None:
        self.env = env

    def reset(self, seed: int) -> tuple[str, dict[str, Any]]:
        text, info = self.env.reset(seed=seed)
        return _joined(text, info), info

    def step(self, action: str) -> tuple[Any, ...]:
        text, reward, terminated, truncated, info = self.env.step(action)
        return text if terminated or truncated else _joined(text, info), reward, terminated, truncated, info

    def close(self) -> None:
        """GEM's base class has no `close`, but its environments with a container or a pool of processes do."""
        if hasattr(self.env, "close"):
            self.env.close()


def _joined(text: str, info: dict[str, Any]) -> str:
    return "\n".join(part.strip("\n") for part in (info.get("prefix"), text, info.get("suffix")) if part)
