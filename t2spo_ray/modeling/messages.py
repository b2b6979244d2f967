"""Chat messages as a prompt's token ids, in which an earlier reply keeps the ids that were sampled.

Text does not always encode back to the ids that it came from. So the chat template gets a marker in place of each
sampled reply, and the reply's own ids replace the marker afterwards. Reasoning has a marker of its own, which lets a
template drop it as it would drop the text.
"""

import re
import secrets
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from t2spo_ray.modeling.chat import Chat, TemplateRefusal
from t2spo_ray.modeling.tool_calls import PROBE, ToolCallParser, calling
from t2spo_ray.prompt import Prompt
from t2spo_ray.types import Message, Tokens, ToolSchema

MARK = f"T{secrets.token_hex(8)}T"
"""The delimiter around a marker's number. It is random, so that no user's text contains it."""
ASKING = {"role": "user", "content": "?"}
END_OF_REASONING = "</think>"
REMEDY = "Choose a model that calls tools, or set model.chat_template=hermes"
KEPT_REASONING = re.compile(rf"<think>\s*{MARK}(\d+){MARK}\s*</think>\s*{MARK}\d+{MARK}")


class MessageEncoder:
    """Encodes chats for one model."""

    def __init__(self, chat: Chat) -> None:
        self._chat = chat
        self._control = re.compile("|".join(map(re.escape, sorted(chat.control_tokens, key=len)[::-1])) or "(?!)")
        # A group often has one prompt, and a conversation's earlier parts come again at every step.
        self._encode_alone = lru_cache(256)(chat.encode_prompt)
        self._encode_part = lru_cache(4096)(lambda text: chat.tokenizer.encode(text, add_special_tokens=False))
        self._split_reply = lru_cache(4096)(self._split)
        self._parser = ToolCallParser(chat)
        self._shows_tools = False

    def encode(self, messages: Sequence[Message], tools: Sequence[ToolSchema] = ()) -> Prompt:
        """The prompt for the next reply. Text that spells a control token stays text."""
        if len(messages) == 1 and messages[0]["role"] == "user" and not tools:
            return Prompt(self._encode_alone(messages[0]["content"]))
        marked: list[Sequence[int]] = []

        def mark(ids: Sequence[int]) -> str:
            marked.append(ids)
            return f"{MARK}{len(marked) - 1}{MARK}"

        def escaped(value: Any) -> Any:
            if isinstance(value, dict):
                return {escaped(key): escaped(item) for key, item in value.items()}
            if isinstance(value, (list, tuple)):
                return [*map(escaped, value)]
            if isinstance(value, str):
                return self._control.sub(lambda match: mark(self._chat.encode_text(match[0])), value)
            return value

        def stand_in(sampled: Tokens) -> Message:
            whole, reasoning, answer = self._split_reply(tuple(sampled.tolist()))
            content = mark(whole)
            if reasoning is not None:
                content = f"<think>{mark(reasoning)}</think>{mark(answer)}"
            return {"role": "assistant", "content": content}

        self._require_tools_shown(tools)
        if any(message["role"] == "tool" for message in messages) and self._needs_calls:
            messages = [*self._with_calls(messages, tools)]
        shown = [stand_in(message["ids"]) if "ids" in message else escaped(message) for message in messages]
        text = self._chat.render(shown, escaped(tools))
        # Where the template kept the reasoning, the whole reply goes in, with its own spacing. It was marked before.
        parts = KEPT_REASONING.sub(lambda match: f"{MARK}{int(match[1]) - 1}{MARK}", text).split(MARK)
        pieces = (marked[int(part)] if at % 2 else self._encode_part(part) for at, part in enumerate(parts))
        return Prompt(np.array([token for piece in pieces for token in piece], np.int32))

    def write_reply(self, message: Message) -> str:
        """The text that a model writes for an assistant's message: its tool calls are in the chat template's format."""
        if not (message.get("tool_calls") or message.get("reasoning_content")):
            return message["content"]
        chat = self._chat
        opening = chat.render([ASKING])
        ending = chat.render([ASKING, {"role": "assistant", "content": MARK}], prompt=False)
        return (
            chat.render([ASKING, message], prompt=False).removeprefix(opening).removesuffix(ending.rpartition(MARK)[2])
        )

    @cached_property
    def _needs_calls(self) -> bool:
        """Whether the template shows a tool's result only after a message that has `tool_calls`."""
        result = {"role": "tool", "name": PROBE.name, "content": MARK}
        for reply in ({"role": "assistant", "content": "!"}, calling(PROBE)):
            with suppress(TemplateRefusal):
                if MARK in self._chat.render([ASKING, reply, result]):
                    return "tool_calls" in reply
        raise TemplateRefusal(f"the chat template of model.name leaves the results of tools out. {REMEDY}")

    def _with_calls(self, messages: Sequence[Message], tools: Sequence[ToolSchema]) -> Iterator[Message]:
        """The messages for such a template: sampled calls lose their ids, and a result of no call is a user's text."""
        has_called = False
        for message in messages:
            if "ids" in message:
                parsed = self._parser.parse(self._chat.decode(message["ids"]), tools)
                if parsed.calls:
                    message = calling(*parsed.calls) | message
                    message |= {"content": parsed.content, "reasoning_content": parsed.reasoning}
                    del message["ids"]
            if message["role"] != "tool":
                has_called = "tool_calls" in message
            elif not has_called:
                message = message | {"role": "user"}
            yield message

    def _split(self, sampled: tuple[int, ...]) -> tuple[list[int], list[int] | None, list[int]]:
        """A reply's ids with no stop token: all of them, those of its reasoning if it has any, and those after it."""
        chat = self._chat
        decode = self._chat.tokenizer.decode
        ids = [*sampled[:-1]] if sampled and sampled[-1] in chat.stop_ids else [*sampled]
        opened = self._encode_part("<think>" + chat.reply_opening.rpartition("<think>")[2]) * chat.opens_reasoning
        reasoning, rest = chat.split_reasoning(decode(ids))
        if reasoning is None or not rest:
            return opened + ids, None if reasoning is None else ids, []
        tails = ((end, decode(ids[max(0, end - len(END_OF_REASONING)) : end])) for end in range(1, len(ids) + 1))
        end, tail = next((end, tail) for end, tail in tails if END_OF_REASONING in tail)
        answer = chat.encode_text(tail.partition(END_OF_REASONING)[2]) + ids[end:]
        while answer and not decode(answer[:1]).strip():
            del answer[0]
        return opened + ids, ids[:end], answer

    def _require_tools_shown(self, tools: Sequence[ToolSchema]) -> None:
        if tools and not self._shows_tools:
            if self._chat.render([ASKING], tools) == self._chat.render([ASKING]):
                raise TemplateRefusal(f"the chat template of model.name leaves tools out. {REMEDY}")
            self._shows_tools = True
