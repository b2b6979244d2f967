"""The adapter for GEM's environments (the `gem-llm` package)."""

from collections.abc import Mapping
from typing import Any

from envs.gym_text import GymText
from t2spo_ray.packages import require_extra


class Gem(GymText):
    """A GEM environment by its id. The other options go to `gem.make`."""

    def __init__(self, id: str, **options: Any) -> None:
        require_extra(f"env.name=gem:{id}", "gem", "gem")
        import gem

        super().__init__(gem.make(id, **options))

    def _shown(self, observation: Any, info: Mapping[str, Any]) -> str:
        """The observation with what GEM keeps apart from it: the board, or the request for the next move."""
        return "\n".join(part.strip("\n") for part in (info.get("prefix"), observation, info.get("suffix")) if part)
