"""Grammars that hold a reply to a tool call or to a JSON schema. xgrammar turns them into token masks."""

import json
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from t2spo_ray.modeling.call_formats import CallFormat
from t2spo_ray.modeling.chat import Chat
from t2spo_ray.types import Flags, ToolSchema

Format = dict[str, Any]
"""A part of a reply, as xgrammar's structural tags describe it."""

MAX_SPACES = 16
"""The most whitespace in a row. Without a limit, a confused model may write whitespace until its token limit."""
CACHE_BYTES = 512 << 20


@dataclass(frozen=True)
class Grammar:
    """The replies that may be sampled."""

    source: str
    """A structural tag in JSON, from which vLLM compiles the same grammar."""
    compiled: Any


class Matcher:
    """Follows one reply through a grammar."""

    def __init__(self, grammar: Grammar) -> None:
        import xgrammar

        self._matcher = xgrammar.GrammarMatcher(grammar.compiled)
        self._tokens = grammar.compiled.tokenizer_info.vocab_size
        self._bits = xgrammar.allocate_token_bitmask(1, self._tokens)

    def mask(self) -> bytes:
        """The tokens that may come next, as a compressed bit for each."""
        self._matcher.fill_next_token_bitmask(self._bits)
        words = self._bits.numpy().view(np.uint32)
        words[0, -1] &= 0xFFFFFFFF >> (-self._tokens % 32)  # xgrammar may set the bits after the last token's
        return _compressed(words.tobytes())

    def accept(self, token: int) -> None:
        """Go on after a sampled token."""
        if not self._matcher.accept_token(token):
            raise RuntimeError(f"the engine sampled token {token}, which the reply's grammar forbids")


class GrammarCompiler:
    """Compiles grammars for one model."""

    def __init__(self, chat: Chat) -> None:
        self._chat = chat

    def compile(self, answers: Sequence[Format]) -> Grammar:
        """The grammar of a reply that is one of these, after free reasoning if the model reasons."""
        chat = self._chat
        parts: list[Format] = [{"type": "or", "elements": answers}]
        begin = "" if chat.opens_reasoning else "<think>"
        thought = {"type": "tag", "begin": begin, "content": {"type": "any_text"}, "end": "</think>"}
        reasoning = {"type": "sequence", "elements": [thought, {"type": "regex", "pattern": r"\n{0,2}"}]}
        if chat.opens_reasoning:
            parts.insert(0, reasoning)
        elif chat.reasons and "</think>" not in chat.reply_opening:
            parts.insert(0, {"type": "optional", "content": reasoning})
        source = json.dumps({"type": "structural_tag", "format": {"type": "sequence", "elements": parts}})
        return Grammar(source, self._compiler.compile_structural_tag(source))

    @cached_property
    def _compiler(self) -> Any:
        import xgrammar

        chat = self._chat
        vocabulary = xgrammar.TokenizerInfo.from_huggingface(chat.tokenizer, stop_token_ids=[*chat.stop_ids])
        return xgrammar.GrammarCompiler(vocabulary, cache_limit_bytes=CACHE_BYTES)


def json_format(schema: dict[str, Any], style: str = "json") -> Format:
    """A value that fits a JSON schema."""
    return {"type": "json_schema", "json_schema": schema, "style": style, "max_whitespace_cnt": MAX_SPACES}


def calls_format(tools: Sequence[ToolSchema], written: CallFormat, *, several: bool) -> Format:
    """One call of one of these tools, or several."""
    calls = [
        {
            "type": "tag",
            "begin": written.begin.replace("NAME", tool["function"]["name"]),
            "content": json_format({"type": "object"} | tool["function"].get("parameters", {}), written.style),
            "end": written.end,
        }
        for tool in tools
    ]
    one = not (several and written.repeats)
    return {
        "type": "tags_with_separator",
        "tags": calls,
        "separator": "\n",
        "at_least_one": True,
        "stop_after_first": one,
    }


def unpack_mask(mask: bytes, vocabulary: int) -> Flags:
    """For each token, whether a `Matcher`'s mask allows it. A model's spare rows, beyond its tokenizer's, are not."""
    bits = np.frombuffer(zlib.decompress(mask), np.uint8)
    return np.unpackbits(bits, count=vocabulary, bitorder="little").view(bool)


@lru_cache(1024)
def _compressed(bits: bytes) -> bytes:
    """Equal masks become one object, which memory and pickle then hold once."""
    return zlib.compress(bits)
