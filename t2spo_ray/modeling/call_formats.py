"""The formats in which models write tool calls: how each is recognised, read and enforced."""

from dataclasses import dataclass
from typing import Any

OUTSIDE_STRINGS = r'"(?:[^"\\\n]|\\.)*+"?(*SKIP)(*FAIL)|'
"""Before a pattern, this keeps it from matching inside a JSON string, also one that is unfinished."""
LLAMA_3_CALL = r'\{\s*(?:"type":\s*"function",\s*)?"name":\s*"[^"]*",\s*"parameters"'
AS_JSON = {"content": "json", "content_args": {"allow_non_json": True}, "transform": {"function": "{content}"}}


@dataclass(frozen=True)
class CallFormat:
    """One way of writing a tool call."""

    sign: str
    """A pattern that only a call in this format matches."""
    field: dict[str, Any]
    """How to read a call: the `tool_calls` field of a response template of transformers."""
    begin: str
    """The text before the arguments, with `NAME` for the tool's."""
    end: str
    style: str = "json"
    """xgrammar's name for the notation of the arguments."""
    repeats: bool = True
    """Whether a reply can have several calls."""


HERMES = CallFormat(
    sign=r"<tool_call>\s*\{",
    field={"open": "<tool_call>", "close_pattern": OUTSIDE_STRINGS + "</tool_call>", **AS_JSON},
    begin='<tool_call>\n{"name": "NAME", "arguments": ',
    end="}\n</tool_call>",
)
QWEN_XML = CallFormat(
    sign=r"<tool_call>\s*<function=",
    field={
        "open_pattern": r"<tool_call>\s*<function=(?P<name>[^>\n]+)>",
        "close_pattern": r"(?<=(?:</parameter>|<function=[^>\n]+>)\s*)</function>\s*</tool_call>",
        "content": "xml-inline",
        # A value keeps its own spaces, such as the indentation of code.
        "content_args": {
            "tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>(?=\s*(?:<parameter=|\Z))"
        },
        "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
    },
    begin="<tool_call>\n<function=NAME>\n",
    end="\n</function>\n</tool_call>",
    style="qwen_xml",
)
LLAMA_3 = CallFormat(
    sign=LLAMA_3_CALL,
    field={"open_pattern": rf"(?:<\|python_tag\|>)?(?={LLAMA_3_CALL})", **AS_JSON},
    begin='{"name": "NAME", "parameters": ',
    end="}",
    repeats=False,
)
FORMATS = (HERMES, QWEN_XML, LLAMA_3)
