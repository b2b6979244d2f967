"""Several environments in one run. A task's id there is `NAME:ID`, with the environment's name in `env.mix`."""

from collections.abc import Mapping

from envs.protocol import Env
from envs.spec import EnvSpec
from t2spo_ray.config import EnvConfig
from t2spo_ray.errors import ConfigError


class MixSpec(EnvSpec):
    """The spec of `env.mix`."""

    def __init__(self, config: EnvConfig, members: Mapping[str, EnvSpec]) -> None:
        super().__init__(config)
        self._members = members

    @property
    def members(self) -> Mapping[str, EnvSpec]:
        return self._members

    def make(self) -> Env:
        raise ConfigError("this takes one environment, and env.mix has several. Name one in env.name")

    def facts(self) -> dict[str, object]:
        return {name: member.facts() for name, member in self.members.items()}


def in_mix(name: str, task: str) -> str:
    """A task's id in a run. Outside a mix the name is empty, and the id is the environment's own."""
    return f"{name}:{task}" if name else task


def split_id(task: str, members: Mapping[str, object]) -> tuple[str, str]:
    """The name and the environment's own id that `in_mix` joined."""
    if "" in members:
        return "", task
    name, _, own = task.partition(":")
    if name not in members:
        raise ConfigError(f"the task {task!r} must begin with a name in env.mix and a colon: {', '.join(members)}")
    return name, own
