"""Reads tool calls from a reply, in the model's own format, with transformers' parser."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace
from typing import Any

from t2spo_ray.modeling.chat import Chat, TemplateRefusal
from t2spo_ray.types import ToolCall, ToolSchema

HERMES_FAMILY = "qwen2"
"""The architecture under which transformers lists the format of JSON in `<tool_call>` tags."""
LLAMA_3_HEADER = "<|start_header_id|>"
LLAMA_3_CALL = r'\{\s*(?:"type":\s*"function",\s*)?"name":\s*"[^"]*",\s*"parameters"'
LLAMA_3_REPLIES = {
    "start_anchor": f"{LLAMA_3_HEADER}assistant<|end_header_id|>\n\n",
    "fields": {
        "tool_calls": {
            "open_pattern": rf"(?:<\|python_tag\|>)?(?={LLAMA_3_CALL})",
            "repeats": True,
            "content": "json",
            "transform": {"function": "{content}"},
        },
        "content": {"content": "text"},
    },
}
"""Llama 3 writes one call, as bare JSON that ends the reply. transformers does not list this format."""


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

    def parse(self, text: str, tools: Sequence[ToolSchema]) -> ParsedReply:
        """The parts of any text that the model can write."""
        chat = self._chat
        template = self._response_template
        try:
            message = chat.tokenizer.parse_response(text, template, prefix=chat.reply_opening, tools=[*tools])
            calls = tuple(_call(each["function"]) for each in message.get("tool_calls") or ())
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            return ParsedReply(
                text, error="the tool call could not be read. It needs a name and an object of arguments"
            )
        return ParsedReply(message.get("content") or "", message.get("thinking") or "", calls)

    @cached_property
    def _response_template(self) -> dict[str, Any]:
        """The tokenizer's own description of its replies, or else the one that `transformers serve` would use."""
        from transformers.cli.serving.utils import get_response_template

        tokenizer = self._chat.tokenizer
        written = str(tokenizer.chat_template)
        for family in (self._chat.model_type, HERMES_FAMILY if "<tool_call>" in written else ""):
            if found := get_response_template(tokenizer, SimpleNamespace(config=SimpleNamespace(model_type=family))):
                return found
        if LLAMA_3_HEADER in written:
            return LLAMA_3_REPLIES
        raise TemplateRefusal(
            "transformers cannot read the tool calls of model.name. Give its tokenizer a `response_template`, or set "
            "model.chat_template=hermes"
        )


def _call(function: dict[str, Any]) -> ToolCall:
    name = function["name"]
    arguments = function.get("arguments", function.get("parameters", {}))
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        raise TypeError
    call = ToolCall(name, arguments)
    str(call).encode()  # JSON can spell half a character, which no file can store
    return call
