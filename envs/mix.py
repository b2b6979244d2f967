"""Several environments in one run. A task's id there is `NAME:ID`, with the environment's name in `env.mix`."""

from collections.abc import Mapping, Sequence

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

    def duplicates(self, train: Sequence[str], held_out: Sequence[str]) -> set[str]:
        def own(name: str, tasks: Sequence[str]) -> list[str]:
            return [task.removeprefix(f"{name}:") for task in tasks if task.startswith(f"{name}:")]

        found = {name: each.duplicates(own(name, train), own(name, held_out)) for name, each in self.members.items()}
        return {in_mix(name, task) for name, tasks in found.items() for task in tasks}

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
