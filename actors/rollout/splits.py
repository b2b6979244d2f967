"""A run's training tasks and held-out tasks, which never overlap."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from actors.rollout.env_calls import retried
from envs import EnvSpec
from envs.mix import in_mix
from t2spo_ray.config import Config
from t2spo_ray.config.loading import with_settings
from t2spo_ray.errors import ConfigError


@dataclass(frozen=True)
class Splits:
    """The tasks of a run. One that an environment lists in both splits, under any id, is only held out."""

    listed: Sequence[str]
    """The training split, as the environments give it."""
    by_env: Mapping[str, Sequence[str]]
    """The tasks to train on, by the environment's name in a mix."""
    held_out: Sequence[str]
    """Empty if the run does not evaluate."""

    @cached_property
    def train(self) -> list[str]:
        """All tasks to train on."""
        return [task for tasks in self.by_env.values() for task in tasks]

    @classmethod
    def of(cls, env_spec: EnvSpec, config: Config) -> "Splits":
        """The splits that a config names."""
        listed = {name: _tasks(name, each, each.config.split, config) for name, each in env_spec.members.items()}
        held_out = held_out_tasks(env_spec, config) if config.eval.every else []
        all_listed = [task for tasks in listed.values() for task in tasks]
        others = [*held_out, *_kept_for_the_test(env_spec, config)]
        barred = {*others} | env_spec.duplicates(all_listed, others)
        by_env = {name: [task for task in tasks if task not in barred] for name, tasks in listed.items()}
        if not all(by_env.values()):
            raise ConfigError(
                f"every task of {config.env.split} is also in {config.held_out_split}, so none is left to train on. "
                "Give each split its own tasks, or set eval.every=0"
            )
        return cls(all_listed, by_env, held_out)


def with_validation(config: Config) -> Config:
    """The config of a new run, which evaluates on any validation split, so that the test split chooses nothing."""
    is_open = config.eval.every and not config.eval.split
    return with_settings(config, {"eval.split": "valid"}) if is_open and config.env.has_validation else config


def held_out_tasks(env_spec: EnvSpec, config: Config) -> list[str]:
    """The tasks of each environment's held-out split."""
    return [
        task
        for name, member in env_spec.members.items()
        for task in _tasks(name, member, config.with_env(member.config).held_out_split, config)
    ]


def _kept_for_the_test(env_spec: EnvSpec, config: Config) -> list[str]:
    """The rows of `env.tasks.test`, in a run that evaluates on another split."""
    return [
        in_mix(name, task)
        for name, each in env_spec.members.items()
        if each.task_files and each.config.tasks.test and "test" not in (each.config.split, config.held_out_split)
        for task in each.task_files.ids("test")
    ]


def _tasks(name: str, env_spec: EnvSpec, split: str, config: Config) -> Sequence[str]:
    """A split's tasks. An environment that raises gets the retries that it would get in a rollout."""
    tasks = retried(partial(env_spec.checked_tasks, split), config.rollout)
    return [in_mix(name, task) for task in tasks] if name else tasks
