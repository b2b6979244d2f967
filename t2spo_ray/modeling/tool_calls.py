"""Takes a reply apart into reasoning, text and tool calls, in the model's own format, with transformers' parser."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any

from t2spo_ray.modeling.call_formats import FORMATS, CallFormat
from t2spo_ray.modeling.chat import Chat, TemplateRefusal
from t2spo_ray.modeling.schemas import without_references
from t2spo_ray.types import Message, ToolCall, ToolSchema

PROBE = ToolCall("probe")
NEXT = "\0"
"""A sentinel that is appended to a partial reply, to find which field the next token would be in."""
UNREADABLE = (ValueError, KeyError, TypeError, AttributeError, RecursionError)


@dataclass(frozen=True)
class ParsedReply:
    """A reply, taken apart."""

    content: str
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    error: str = ""
    """Why a call in it could not be read. `content` is then the whole reply."""


class ToolCallParser:
    """The parser for one model's replies."""

    def __init__(self, chat: Chat) -> None:
        self._chat = chat

    def parse(self, text: str, tools: Sequence[ToolSchema], *, is_cut: bool = False) -> ParsedReply:
        """The parts of any text that the model can write. `is_cut` says that a limit ended it."""
        reasoning, answer = self._split(text, tools)
        if not tools:
            return ParsedReply(answer, reasoning or "")
        if is_cut and self._last_field(answer) == "tool_calls":
            return ParsedReply(text, error="the reply was cut off inside a tool call")
        parser = self._parser(tools=without_references(tools))
        try:
            parser.feed(answer)
            message, _ = parser.finalize()
            calls = tuple(_call(each["function"]) for each in message.get("tool_calls") or ())
        except UNREADABLE:
            return ParsedReply(
                text, error="the tool call could not be read. It needs a name and an object of arguments"
            )
        return ParsedReply(message.get("content", "").strip(), reasoning or message.get("thinking", ""), calls)

    def ends_in_content(self, text: str, tools: Sequence[ToolSchema]) -> bool:
        """Whether what follows this start of a reply is content: no reasoning, no space after that, and no call."""
        reasoning, answer = self._split(text, tools)
        if reasoning is not None and not answer:
            return False
        return not tools or self._last_field(answer) == "content"

    @cached_property
    def call_format(self) -> CallFormat | None:
        """The format in which the chat template writes a call, if it is a known one."""
        written = ""
        with suppress(TemplateRefusal):
            written = self._chat.render([{"role": "user", "content": "?"}, calling(PROBE)], prompt=False)
        return next((each for each in FORMATS if re.search(each.sign, written)), None)

    def _split(self, text: str, tools: Sequence[ToolSchema]) -> tuple[str | None, str]:
        """Without tools, think tags are text unless the model reasons: an agent may have asked for them."""
        return self._chat.split_reasoning(text) if tools or self._chat.reasons else (None, text)

    def _last_field(self, answer: str) -> str:
        """The response template's field in which a text ends."""
        parser = self._parser()
        with suppress(*UNREADABLE):
            for event in parser.feed(answer + NEXT)[-1:]:
                if event.get("text", "").endswith(NEXT):
                    return event["field"]
        return "tool_calls"  # one that is broken, or whose opening the parser still holds back

    @cached_property
    def _parser(self) -> Callable[..., Any]:
        """A factory of parsers, each for one reply."""
        from transformers.utils.chat_parsing.response_parser import ResponseParser, load_response_template

        return partial(ResponseParser, load_response_template(self._response_template()), prefix="")

    def _response_template(self) -> dict[str, Any]:
        """The description of replies in a known format; else the tokenizer's own, or that of `transformers serve`."""
        if self.call_format:
            content = {"content_args": {"strip": False}, "repeats": True, "join": ""}
            calls = self.call_format.field | {"repeats": True}
            return {"start_anchor": NEXT, "fields": {"tool_calls": calls, "content": content}}
        from transformers.cli.serving.utils import get_response_template

        model = SimpleNamespace(config=SimpleNamespace(model_type=self._chat.model_type))
        found = get_response_template(self._chat.tokenizer, model)
        if not found:
            raise TemplateRefusal(
                "transformers cannot read the tool calls of model.name. Give its tokenizer a `response_template`, or "
                "set model.chat_template=hermes"
            )
        return found


def calling(*calls: ToolCall) -> Message:
    """The assistant's message that makes these calls."""
    made = [{"type": "function", "function": {"name": call.name, "arguments": call.arguments}} for call in calls]
    return {"role": "assistant", "content": "", "tool_calls": made}


def _call(function: dict[str, Any]) -> ToolCall:
    name = function["name"]
    arguments = function.get("arguments", function.get("parameters", {}))
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        raise TypeError
    # Python's JSON can spell NaN, which no other reads, and half a character, which no file can store.
    json.dumps(function, ensure_ascii=False, allow_nan=False).encode()
    return ToolCall(name, arguments)
