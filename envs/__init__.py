"""Text environments behind one small protocol.

env = envs.make("alfworld", data=PATH)  # or "webshop", or "my_env.py"
observation = env.reset(env.tasks("train")[0])
observation = env.step(observation.actions[0])
"""

from collections.abc import Mapping
from pkgutil import resolve_name
from typing import Any

from envs.gym_text import GymText
from envs.mix import MixSpec
from envs.own import spec_in_file, spec_of_reward
from envs.prompter import Prompter
from envs.protocol import Endpoint, Env, Observation, Outcome, Teacher, Turn
from envs.registry import named_spec
from envs.spec import ENV_FILE, EnvSpec, read_sources
from envs.tools import Tool, ToolError
from t2spo_ray.config import EnvConfig, names_a_file
from t2spo_ray.config.loading import load_config
from t2spo_ray.errors import TransientError
from t2spo_ray.types import ToolCall

__all__ = [
    "Endpoint",
    "Env",
    "EnvSpec",
    "GymText",
    "Observation",
    "Outcome",
    "Prompter",
    "Teacher",
    "Tool",
    "ToolCall",
    "ToolError",
    "TransientError",
    "Turn",
    "load",
    "make",
]


def make(name: str, **options: Any) -> Env:
    """An environment by name. The options are those of `AlfWorld`, of `WebShop`, or of the class that is named."""
    if name == "alfworld":
        return resolve_name("envs.alfworld:AlfWorld")(**options)
    if name == "webshop":
        return resolve_name("envs.webshop:WebShop")(**options)
    return load(load_config(None, [f"env.name={name}"]).env.model_copy(update={"options": options})).make()


def load(config: EnvConfig, sources: Mapping[str, bytes] | None = None) -> EnvSpec:
    """The spec of the environment that a config names.

    `sources` are the `EnvSpec.sources` of an earlier call, which spare a node the files themselves.
    """
    if config.mix:
        return _load_mix(config, sources)
    sources = read_sources(config) if sources is None else sources
    if config.reward:
        spec = spec_of_reward(config, sources)
    elif names_a_file(config.name):
        spec = spec_in_file(config, sources[ENV_FILE])
    else:
        spec = named_spec(config)
    spec.sources = sources
    return spec


def _load_mix(config: EnvConfig, sources: Mapping[str, bytes] | None) -> EnvSpec:
    """A member's files are among the mix's as `NAME-FILE`."""
    members = {}
    for name, member in config.members().items():
        prefix = f"{name}-"
        own = {file.removeprefix(prefix): text for file, text in (sources or {}).items() if file.startswith(prefix)}
        members[name] = load(member, own or None)
    spec = MixSpec(config, members)
    spec.sources = {f"{name}-{file}": text for name, each in members.items() for file, text in each.sources.items()}
    return spec
