"""What the policy reads at each step of an episode: `env.context`."""

from collections.abc import Callable, Sequence
from typing import Protocol

from envs import Observation, Prompter, Turn
from t2spo_ray.config import EnvConfig
from t2spo_ray.types import Message


class Context(Protocol):
    """The chat messages of one episode."""

    def messages(self, past: Sequence[Turn], now: Observation) -> list[Message]:
        """The messages that the policy replies to in this state. It is asked once for each state."""

    def record(self, reply: Message, results: Sequence[Message]) -> None:
        """Take the reply to those messages, and the results of its tool calls."""


class Window:
    """One message, in which the prompter shows the task and the last steps."""

    def __init__(self, prompter: Prompter, system: list[Message]) -> None:
        self._prompter, self._system = prompter, system

    def messages(self, past: Sequence[Turn], now: Observation) -> list[Message]:
        return [*self._system, {"role": "user", "content": self._prompter.prompt(past, now)}]

    def record(self, reply: Message, results: Sequence[Message]) -> None:
        pass


class Conversation:
    """The whole episode: a user's message for each observation, or tool messages where tools gave it."""

    def __init__(self, prompter: Prompter, system: list[Message]) -> None:
        self._prompter, self._messages, self._has_results = prompter, [*system], False

    def messages(self, past: Sequence[Turn], now: Observation) -> list[Message]:
        if not self._has_results:
            self._messages.append({"role": "user", "content": self._prompter.message(past, now)})
        return [*self._messages]

    def record(self, reply: Message, results: Sequence[Message]) -> None:
        self._messages += [reply, *results]
        self._has_results = bool(results)


CONTEXTS: dict[str, Callable[[Prompter, list[Message]], Context]] = {"window": Window, "conversation": Conversation}


def new_context(prompter: Prompter, config: EnvConfig) -> Context:
    """The context for an episode that is about to begin."""
    system = [] if config.system is None else [{"role": "system", "content": config.system}]
    return CONTEXTS[config.context](prompter, system)
