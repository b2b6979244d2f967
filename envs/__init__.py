"""Text environments behind one small protocol.

env = envs.make("alfworld", data=PATH)  # or "webshop", or "my_env.py"
observation = env.reset(env.tasks("train")[0])
observation = env.step(observation.actions[0])
"""

from typing import Any

from envs.gym import GymText
from envs.prompter import Prompter
from envs.protocol import Endpoint, Env, Observation, Outcome, Teacher, Turn
from envs.spec import EnvSpec
from envs.tools import Tool, ToolError
from t2spo_ray.config import EnvConfig, names_a_file
from t2spo_ray.config.env import BUNDLED_ENV
from t2spo_ray.errors import ConfigError
from t2spo_ray.types import ToolCall

__all__ = [
    "Endpoint",
    "Env",
    "EnvSpec",
    "GymText",
    "Kit",
    "Observation",
    "Outcome",
    "Prompter",
    "Teacher",
    "Tool",
    "ToolCall",
    "ToolError",
    "Turn",
    "from_config",
    "load",
    "make",
]


def make(name: str, **options: Any) -> Env:
    """An environment by name. The options are those of `AlfWorld`, of `WebShop`, or of the class in the file."""
    if name == "alfworld":
        from envs.alfworld import AlfWorld

        return AlfWorld(**options)
    if name == "webshop":
        from envs.webshop import WebShop

        return WebShop(**options)
    if names_a_file(name) or BUNDLED_ENV.fullmatch(name):
        return from_config(EnvConfig(name=name, options=options))
    raise ConfigError(f"env.name: there is no environment {name!r}; use alfworld, webshop or a .py file")


def load(config: EnvConfig) -> EnvSpec:
    """The spec of the environment that a config names."""
    if config.name == "alfworld":
        from envs.alfworld.spec import AlfWorldSpec

        return AlfWorldSpec(config)
    if config.name == "webshop":
        from envs.webshop.spec import WebShopSpec

        return WebShopSpec(config)
    if not names_a_file(config.name):
        from envs.bundled import BundledSpec

        return BundledSpec(config)
    from envs.own import FileSpec

    return FileSpec(config)


def from_config(config: EnvConfig) -> Env:
    """The environment that a config names."""
    return load(config).make()
