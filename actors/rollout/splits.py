"""A run's training tasks and held-out tasks, which never overlap."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from actors.rollout.env_calls import retried
from envs import EnvSpec
from t2spo_ray.config import Config
from t2spo_ray.errors import ConfigError


@dataclass(frozen=True)
class Splits:
    """The tasks of a run. One that the environment lists in both splits is only held out."""

    listed: Sequence[str]
    """The training split, as the environment gives it."""
    train: Sequence[str]
    held_out: Sequence[str]
    """Empty if the run does not evaluate."""

    @classmethod
    def of(cls, env_spec: EnvSpec, config: Config) -> "Splits":
        """The splits that a config names."""
        listed = checked_tasks(env_spec, config.env.split, config)
        held_out = checked_tasks(env_spec, config.held_out_split, config) if config.eval.every else []
        barred = {*held_out}
        train = listed if barred.isdisjoint(listed) else [task for task in listed if task not in barred]
        if not train:
            raise ConfigError(
                f"every task of {config.env.split} is also in {config.held_out_split}, so none is left to train on. "
                "Give each split its own tasks, or set eval.every=0"
            )
        return cls(listed, train, held_out)


def checked_tasks(env_spec: EnvSpec, split: str, config: Config) -> Sequence[str]:
    """A split's tasks. An environment that raises gets the retries that it would get in a rollout."""
    return retried(partial(env_spec.checked_tasks, split), config.rollout.retries)
