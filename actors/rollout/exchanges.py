"""What a model was asked and what it answered, as chat messages that any model can read."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from t2spo_ray.modeling.tool_calls import ParsedReply, calling
from t2spo_ray.pictures import Picture
from t2spo_ray.types import Message, Step, ToolSchema

UNOPENED_REASONING = re.compile(r"\A(?=(?:(?!<think>).)*</think>)", re.DOTALL)
"""The start of a reply whose first `<think>` was written by the chat template."""


@dataclass(frozen=True)
class Exchange:
    """One request to a model, and its reply."""

    messages: Sequence[Message]
    tools: Sequence[ToolSchema]
    reply: ParsedReply

    @property
    def message(self) -> Message:
        """The reply as the assistant's message, in no model's own format."""
        content = UNOPENED_REASONING.sub("<think>", self.reply.content)
        message = calling(*self.reply.calls) | {"reasoning_content": self.reply.reasoning}
        return {key: value for key, value in message.items() if value} | {"content": content}

    def goes_on_from(self, earlier: "Exchange") -> bool:
        """Whether its messages begin with an earlier request and the reply to that."""
        count = len(earlier.messages)
        if len(self.messages) <= count or (self.messages[:count], self.tools) != (earlier.messages, earlier.tools):
            return False
        shown = self.messages[count]
        is_untouched = "ids" in shown or words_of(shown) == words_of(earlier.message)
        return shown["role"] == "assistant" and bool(is_untouched)


def conversations(exchanges: Sequence[Exchange | None], steps: Sequence[Step]) -> str:
    """An episode's exchanges as lines of `warmstart.data`: one for each chat. A bad reply has a `weight` of 0.

    A picture that a step holds is named by its key, so that it is stored once.
    """
    stored = {picture for step in steps for picture in step.images}

    def named(picture: Picture) -> str:
        return picture.key if picture in stored else picture.url()

    rows: list[dict[str, list[Message]]] = []
    last = None
    for exchange, step in zip(exchanges, steps, strict=True):
        if not exchange:  # a script or a person replied
            return ""
        if not (last and exchange.goes_on_from(last)):
            rows.append({"messages": []} | ({"tools": [*exchange.tools]} if exchange.tools else {}))
        messages = rows[-1]["messages"]
        messages += [_as_context(each, named) for each in exchange.messages[len(messages) :]]
        messages.append(exchange.message | {"weight": int(not (step.malformed or step.reply_cut))})
        last = exchange
    return "".join(json.dumps(row) + "\n" for row in rows)


def api_content(message: Message, named: Callable[[Picture], str] = Picture.url) -> object:
    """A message's `content` as OpenAI's chat API takes it: a text, or parts if it has pictures."""
    parts = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": named(part)}}
        for part in message.get("parts", ())
        if part != ""
    ]
    return parts or message["content"]


def _as_context(message: Message, named: Callable[[Picture], str]) -> Message:
    """A message that is not to be learned. A result loses the id of its call, which differs in every episode."""
    kept = {key: value for key, value in message.items() if key not in ("tool_call_id", "parts", "ids")}
    kept["content"] = api_content(message, named)
    return kept | {"weight": 0} if message["role"] == "assistant" else kept


def words_of(message: Message) -> list[object]:
    """What a message says, without its reasoning and the ids of its calls."""
    return [message["content"].strip(), *(call["function"] for call in message.get("tool_calls", ()))]
