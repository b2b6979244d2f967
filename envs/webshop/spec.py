"""WebShop's `EnvSpec`."""

import random
from collections.abc import Sequence

from envs.protocol import Env, Observation, Teacher
from envs.spec import EnvSpec
from envs.webshop.data import GET_DATA, default_folder
from envs.webshop.env import WebShop
from envs.webshop.prompts import WebShopPrompter
from envs.webshop.shopper import shop
from envs.webshop.splits import TEST_GOALS, VALID_GOALS
from t2spo_ray.config import GENERATED, EnvConfig
from t2spo_ray.errors import ConfigError


class WebShopSpec(EnvSpec):
    """WebShop's catalogue, prompter and scripted shopper."""

    prompter_type = WebShopPrompter

    def __init__(self, config: EnvConfig) -> None:
        if config.data == GENERATED:
            raise ConfigError(f"env.data={GENERATED} is for ALFWorld, so unset it with env.data=null. {GET_DATA}")
        data = config.data or str(default_folder(config.webshop.catalogue))
        super().__init__(config.model_copy(update={"data": data}))

    def make(self) -> WebShop:
        return WebShop(self.config.data, **dict(self.config.webshop))

    def teacher(self, env: Env, first: Observation, rng: random.Random) -> Teacher:
        return shop

    def facts(self) -> dict[str, object]:
        summary = self.make().catalogue.summary
        return {"data": self.config.data, "products": summary["products"], "nouns": summary["nouns"]}

    def duplicates(self, train: Sequence[str], held_out: Sequence[str]) -> set[str]:
        """It goes by both held-out splits, so that a run can later be scored on either."""
        if self.config.webshop.shuffle != "fixed":
            return set()
        goals = self.make().catalogue.goals[self.config.webshop.goals]
        barred = range(TEST_GOALS + VALID_GOALS) if self.config.split == "train" else map(int, held_out)
        return {*map(str, goals.worded_as(barred))}.intersection(train)

    def warnings(self, train: Sequence[str], held_out: Sequence[str]) -> list[str]:
        leaks = self.config.webshop.shuffle == "verl-agent"
        return ["with verl-agent's shuffles, the test goals are training goals too"] if leaks else []
