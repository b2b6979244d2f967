"""Recognises the replies that an agent sends back, so that they keep the ids that were sampled."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from actors.rollout.agents.api import Completion
from actors.rollout.exchanges import words_of
from t2spo_ray.modeling.tool_calls import calling
from t2spo_ray.types import Message, Tokens


@dataclass(frozen=True)
class _Sampled:
    ids: Tokens
    reasoning: str
    call_ids: list[str]
    context: int
    """The hash of the messages that it answered."""


class SampledReplies:
    """The replies of one episode."""

    def __init__(self) -> None:
        self._by_words: defaultdict[str, list[_Sampled]] = defaultdict(list)

    def add(self, answered: Sequence[Message], completion: Completion, ids: Tokens) -> None:
        """Remember the reply to some messages."""
        reply = completion.reply
        words = _words(calling(*reply.calls) | {"content": reply.content})
        self._by_words[words].append(_Sampled(ids, reply.reasoning, [*completion.calls], _contexts(answered)[-1]))

    def with_ids(self, messages: Sequence[Message]) -> list[Message]:
        """The messages, in which a reply that the agent left as it was has its ids."""
        return [
            self._recognised(message, context) if message["role"] == "assistant" else message
            for message, context in zip(messages, _contexts(messages), strict=False)
        ]

    def _recognised(self, message: Message, context: int) -> Message:
        """The message with its sampled ids, if it matches one reply unambiguously.

        The ids include the reply's reasoning, which most agents strip. Two replies with the same text may have reasoned
        differently, so call ids and the earlier messages break the tie.
        """
        reasoning = message.get("reasoning_content")
        call_ids = [call["id"] for call in message.get("tool_calls", ())]
        alike = [each for each in self._by_words[_words(message)] if reasoning in (None, each.reasoning)]
        found = (
            [each for each in alike if call_ids and each.call_ids == call_ids]
            or [each for each in alike if each.context == context]
            or [each for each in alike if reasoning or not each.reasoning]
        )
        return message | {"ids": found[-1].ids} if len({each.reasoning for each in found}) == 1 else message


def _words(message: Message) -> str:
    """What a message says, as a key."""
    return repr(words_of(message))


def _contexts(messages: Sequence[Message]) -> list[int]:
    """A hash of the messages before each one, and at last of all."""
    return [*accumulate(messages, lambda before, message: hash((before, _words(message))), initial=0)]
