"""ALFWorld's `EnvSpec`."""

import random
from collections.abc import Sequence
from contextlib import closing

from envs.alfworld import AlfWorld
from envs.alfworld.data import default_folder
from envs.alfworld.expert import Expert
from envs.alfworld.prompts import AlfWorldPrompter
from envs.alfworld.tasks import FOLDERS
from envs.protocol import Env, Observation, Teacher
from envs.spec import EnvSpec
from t2spo_ray.config import EnvConfig


class AlfWorldSpec(EnvSpec):
    """ALFWorld's games, prompter and scripted expert."""

    prompter_type = AlfWorldPrompter

    def __init__(self, config: EnvConfig) -> None:
        # The default folder is resolved on the driver, since actors may not see its variables.
        super().__init__(config.model_copy(update={"data": config.data or str(default_folder())}))

    def make(self) -> AlfWorld:
        return AlfWorld(self.config.data, self.config.engine, self.config.generator, self.config.processes)

    def teacher(self, env: Env, first: Observation, rng: random.Random) -> Teacher:
        expert = Expert(first, rng)
        return lambda past, now: expert.act(now)

    def task_type(self, task: str) -> str:
        return next((kind for kind, folder in FOLDERS.items() if f"/{folder}-" in task), "")

    def facts(self) -> dict[str, object]:
        return {"data": self.config.data, "engine": self.config.engine}

    def checked_tasks(self, split: str) -> Sequence[str]:
        with closing(self.make()) as env:
            env.check(split)
            return env.tasks(split)
