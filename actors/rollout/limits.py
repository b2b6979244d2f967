"""The limits of a rollout, each with the error that names its setting."""

from t2spo_ray.config import Config
from t2spo_ray.errors import ConfigError, T2spoError, UserCodeError
from t2spo_ray.types import Episode


class PromptTooLong(ConfigError):
    """A prompt is over `rollout.max_prompt_tokens`."""


def require_choices(choices: list[str], task: str, remedy: str) -> list[str]:
    """The choices, if there are any. `remedy` is the setting that the error suggests."""
    if not choices:
        raise ConfigError(f"the environment lists no actions to choose from, on {task}. List them, or set {remedy}")
    return choices


def require_prompt_fits(tokens: int, task: str, config: Config) -> None:
    """Refuse a prompt that is over `rollout.max_prompt_tokens`."""
    limit = config.rollout.prompt_tokens
    if tokens > limit:
        raise PromptTooLong(
            f"a prompt for {task} has {tokens} tokens, over rollout.max_prompt_tokens={limit}. "
            "Raise that limit, or shorten the prompt with a lower env.window"
        )


def require_reply_fits(tokens: int, config: Config) -> None:
    """Refuse a command that is over `rollout.max_reply_tokens`."""
    limit = config.rollout.max_reply_tokens
    if tokens > limit:
        raise ConfigError(f"a command takes {tokens} tokens, over rollout.max_reply_tokens={limit}. Raise that limit")


def require_few_faults(episodes: list[Episode], config: Config) -> list[Episode]:
    """The episodes that could be played. More than `rollout.max_set_aside` of a batch that could not stop the run."""
    faults = [episode.fault for episode in episodes if episode.fault]
    most = config.rollout.max_set_aside
    if len(faults) > most * len(episodes):
        raise T2spoError(
            f"{faults[0]}.\n{len(faults)} of {len(episodes)} episodes could not be played, "
            f"over rollout.max_set_aside={most:g}"
        )
    return [episode for episode in episodes if not episode.fault]


def require_few_errors(episodes: list[Episode], config: Config) -> None:
    """Stop if over `rollout.max_errors` of a batch ended in an error, which points to a bug and not to the policy."""
    errors = [episode.error for episode in episodes if episode.error]
    if len(errors) > config.rollout.max_errors * len(episodes):
        raise UserCodeError(
            f"{len(errors)} of {len(episodes)} episodes ended in an error, over rollout.max_errors="
            f"{config.rollout.max_errors:g}. If bad replies cause it, catch it and return a failure. "
            f"The first:\n{errors[0]}"
        )
