"""WebShop behind the protocol."""

import random
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from envs.protocol import Observation
from envs.webshop.data import default_folder, open_catalogue
from envs.webshop.goals import Goal
from envs.webshop.session import Session
from envs.webshop.splits import parse_task, split_tasks
from t2spo_ray.config import WebShopConfig

_shared_catalogue = lru_cache(maxsize=8)(open_catalogue)


class WebShop:
    """Plays one episode at a time. Cheap to make: a process maps each catalogue once.

    Args:
        data: a prepared folder, or a folder or archive of upstream's files. Unset: where `t2spo data` puts it.
        settings: the keys of `env.webshop`, such as `goals="human"`.
    """

    blocking = False

    def __init__(self, data: str | Path | None = None, **settings: object) -> None:
        self._config = config = WebShopConfig.model_validate(settings)
        folder = Path(data or default_folder(config.catalogue)).expanduser().absolute()
        self.catalogue = _shared_catalogue(folder, config.catalogue)
        self._goals = self.catalogue.goals[config.goals]
        self._session: Session | None = None

    def tasks(self, split: str) -> Sequence[str]:
        return split_tasks(split, len(self._goals), self._config)

    def goal(self, task: str) -> Goal:
        return self._goals.goal(*parse_task(task, len(self._goals)))

    def reset(self, task: str) -> Observation:
        index, seed = parse_task(task, len(self._goals))
        goal = self._goals.goal(index, seed)
        prices = self._goals.draw(seed).prices
        self._session = Session(self.catalogue, goal, prices, random.Random(f"{seed}:{index}"))
        return self._session.observation

    def step(self, action: str) -> Observation:
        if self._session is None:
            raise RuntimeError("No WebShop episode is running: call reset(task) before step(action).")
        return self._session.step(action)

    def close(self) -> None:
        self._session = None
