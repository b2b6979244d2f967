"""Chat messages as a prompt's token ids, in which an earlier reply keeps the ids that were sampled.

Text does not always encode back to the ids that it came from. So the chat template gets a marker in place of each
sampled reply, and the reply's own ids replace the marker afterwards. Reasoning has a marker of its own, which lets a
template drop it as it would drop the text.
"""

import os
import re
import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from t2spo_ray.modeling.chat import Chat, TemplateRefusal
from t2spo_ray.modeling.schemas import without_references
from t2spo_ray.modeling.tool_calls import PROBE, ToolCallParser, calling
from t2spo_ray.pictures import Picture, pictures_in
from t2spo_ray.prompt import Prompt
from t2spo_ray.types import Message, Tokens, ToolSchema

MARK = f"T{secrets.token_hex(8)}T"
"""The delimiter around a marker's number. It is random, so that no user's text contains it."""
ASKING = {"role": "user", "content": "?"}
MARKED = {"role": "assistant", "content": MARK}
NO_THOUGHT = secrets.token_hex(8)
"""A stand-in for empty reasoning, for which many templates write no think tags."""
END_OF_REASONING = "</think>"
REMEDY = "Choose a model that calls tools, or set model.chat_template=hermes"
EMPTY_REASONING = re.compile(r"\A\s*<think>\s*</think>\s*")
KEPT_REASONING = re.compile(rf"<think>\s*{MARK}(\d+){MARK}\s*</think>\s*{MARK}\d+{MARK}")


class MessageEncoder:
    """Encodes chats for one model."""

    def __init__(self, chat: Chat) -> None:
        self._chat = chat
        self._control = _any_of(chat.control_tokens)
        self._stop = _any_of(filter(None, chat.tokenizer.convert_ids_to_tokens([*chat.stop_ids])))
        # A group often has one prompt, and a conversation's earlier parts come again at every step.
        self._encode_alone = lru_cache(256)(chat.encode_prompt)
        self._encode_part = lru_cache(4096)(chat.encode_inside)
        self._split_reply = lru_cache(4096)(self._split)
        self._parser = ToolCallParser(chat)
        self._shows_tools = False

    def encode(self, messages: Sequence[Message], tools: Sequence[ToolSchema] = ()) -> Prompt:
        """The prompt for the next reply. Text that spells a control token stays text."""
        pictures = pictures_in(messages)
        if len(messages) == 1 and messages[0]["role"] == "user" and not (tools or pictures):
            return Prompt(self._encode_alone(messages[0]["content"]))
        marked: list[Sequence[int]] = []
        replies: list[str] = []

        def stand_in(sampled: Tokens) -> Message:
            whole, reasoning, answer = self._split_reply(tuple(sampled.tolist()))
            replies.append(_mark(marked, whole))
            if reasoning is None:
                return {"role": "assistant", "content": replies[-1]}
            thought, content = _mark(marked, reasoning), _mark(marked, answer)
            if self._reads_reasoning:
                return {"role": "assistant", "reasoning_content": thought, "content": content}
            return {"role": "assistant", "content": f"<think>{thought}</think>{content}"}

        if pictures and not self._chat.processor:
            raise TemplateRefusal(f"the prompt has an image, and model.name takes none: {self._chat.why_no_images}")
        self._require_tools_shown(tools)
        if any(message["role"] == "tool" for message in messages) and self._needs_calls:
            messages = [*self._with_calls(messages, tools)]
        shown = [
            stand_in(each["ids"]) if "ids" in each else self._escaped(_with_parts(each), marked) for each in messages
        ]
        tools = without_references(tools) if tools and self._drops_definitions else tools
        text = self._chat.render(shown, self._escaped(tools, marked))
        # Where the template kept the reasoning, the whole reply goes in, with its own spacing. It was marked before.
        text = KEPT_REASONING.sub(lambda match: f"{MARK}{int(match[1]) - 1}{MARK}", text)
        if replies and any(self._padding):
            lead, trail = self._padding
            for reply in replies:
                text = text.replace(lead + reply, reply).replace(reply + trail, reply)
        return self._with_pictures(text, marked, pictures) if pictures else Prompt(self._prompt_ids(text, marked))

    def encode_reply(self, message: Message, *, bare: bool = False) -> list[int]:
        """The ids that a model must sample after a prompt to give an assistant's message, with the stop token.

        With `bare`, an empty think block that the prompt did not open is left out.
        """
        if not self._chat.tokenizer.chat_template:
            return [*self._chat.encode_reply(message["content"])]
        marked: list[Sequence[int]] = []
        text, stop = self._written(self._escaped(message, marked))
        return [*self._ids(EMPTY_REASONING.sub("", text) if bare else text, marked), stop]

    def _prompt_ids(self, text: str, marked: list[Sequence[int]]) -> Tokens:
        start, mark, rest = text.partition(MARK)
        return np.array([*self._chat.encode_rendered(start), *self._ids(mark + rest, marked)], np.int32)

    def _with_pictures(self, text: str, marked: list[Sequence[int]], pictures: Sequence[Picture]) -> Prompt:
        """The prompt for a rendered text, with the processor's tokens for each picture."""
        processor = self._chat.processor
        assert processor
        if text.count(processor.mark) != len(pictures):
            raise TemplateRefusal("the chat template of model.name leaves images out. Set model.chat_template=hermes")
        text = processor.expanded(text, pictures)
        # A placeholder token that the model itself sampled stands for no image.
        of_template = self._prompt_ids(text, [[-1] * len(ids) for ids in marked])
        return Prompt(self._prompt_ids(text, marked), processor.spans(of_template, pictures))

    def _written(self, message: Message) -> tuple[str, int]:
        """The text that must follow a prompt to give the message, and the stop token that ends it."""
        chat = self._chat
        if chat.reasons and END_OF_REASONING in message["content"]:
            thought, answer = chat.split_reasoning(message["content"].removeprefix("<think>" * chat.opens_reasoning))
            message = message | {"content": answer} | ({"reasoning_content": thought} if thought else {})
        if chat.opens_reasoning and not message.get("reasoning_content"):  # it must close the block all the same
            text, stop_id = self._written(message | {"reasoning_content": NO_THOUGHT})
            return text.replace(NO_THOUGHT, ""), stop_id
        reasoning = message.get("reasoning_content", "")
        opening = chat.render([ASKING])
        before, _, after = chat.render([ASKING, MARKED], prompt=False).partition(MARK)
        whole = chat.render([ASKING, message], prompt=False)
        text = whole.removeprefix(opening)
        may_reason = chat.reasons and END_OF_REASONING not in chat.reply_opening
        if not whole.startswith(opening) or (may_reason and reasoning.strip() not in text):
            # The template writes a past reply otherwise than a new one, so the reasoning is written here.
            whole = chat.render([ASKING, message | {"reasoning_content": ""}], prompt=False)
            text = whole[len(os.path.commonprefix([before, whole])) :]  # noqa: RUF071
            if may_reason and reasoning:
                text = "<think>\n" * (not chat.opens_reasoning) + f"{reasoning}\n{END_OF_REASONING}\n\n{text}"
        if message.get("tool_calls") and message["tool_calls"][0]["function"]["name"] not in text:
            raise TemplateRefusal(f"the chat template of model.name leaves tool calls out. {REMEDY}")
        if stop := self._stop.search(text):
            return text[: stop.start()], chat.tokenizer.convert_tokens_to_ids(stop[0])
        stop = self._stop.search(self._past_reply[1])  # the next turn's first token may be what ends a reply
        stop_id = chat.tokenizer.convert_tokens_to_ids(stop[0]) if stop else chat.tokenizer.eos_token_id
        return text.removesuffix(after), stop_id

    def _escaped(self, value: Any, marked: list[Sequence[int]]) -> Any:
        """The value, with a marker in place of any text that spells a control token."""
        if isinstance(value, dict):
            return {self._escaped(key, marked): self._escaped(item, marked) for key, item in value.items()}
        if isinstance(value, (list, tuple)):
            return [self._escaped(item, marked) for item in value]
        if isinstance(value, str):
            return self._control.sub(
                lambda match: _mark(marked, self._chat.encode_inside(match[0], as_text=True)), value
            )
        return value

    def _ids(self, text: str, marked: list[Sequence[int]]) -> list[int]:
        """The ids of a text that has markers, and that follows other tokens."""
        pieces = (marked[int(part)] if at % 2 else self._encode_part(part) for at, part in enumerate(text.split(MARK)))
        return [token for piece in pieces for token in piece]

    @cached_property
    def _past_reply(self) -> tuple[str, str]:
        """What the template writes before and after an earlier reply."""
        before, _, after = self._chat.render([ASKING, MARKED, ASKING]).partition(MARK)
        return before, after

    @cached_property
    def _padding(self) -> tuple[str, str]:
        """What the template adds to an earlier reply, between a prompt and a stop token. Sampled ids have their own."""
        before, after = self._past_reply
        opening = self._chat.render([ASKING])
        spaces = after[: len(after) - len(after.lstrip(" "))]
        return before[len(opening) :] * before.startswith(opening), spaces * bool(self._stop.match(after, len(spaces)))

    @cached_property
    def _reads_reasoning(self) -> bool:
        """Whether the template writes a message's `reasoning_content` in think tags."""
        text = self._chat.render(
            [ASKING, {"role": "assistant", "reasoning_content": MARK, "content": "!"}], prompt=False
        )
        return bool(re.search(rf"<think>\s*{MARK}", text))

    @cached_property
    def _drops_definitions(self) -> bool:
        """Whether the template leaves a tool's `$defs` out, so that a `$ref` would name nothing."""
        parameters = {"type": "object", "properties": {"a": {"type": "string"}}, "$defs": {"A": {"title": MARK}}}
        tool = {"type": "function", "function": {"name": PROBE.name, "description": "?", "parameters": parameters}}
        return MARK not in self._chat.render([ASKING], [tool])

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
        answer = chat.encode_inside(tail.partition(END_OF_REASONING)[2], as_text=True) + ids[end:]
        while answer and not decode(answer[:1]).strip():
            del answer[0]
        return opened + ids, ids[:end], answer

    def _require_tools_shown(self, tools: Sequence[ToolSchema]) -> None:
        if tools and not self._shows_tools:
            if self._chat.render([ASKING], tools) == self._chat.render([ASKING]):
                raise TemplateRefusal(f"the chat template of model.name leaves tools out. {REMEDY}")
            self._shows_tools = True


def _with_parts(message: Message) -> Message:
    """The message as chat templates take it: if it shows images, with a list of parts as its content."""
    if "parts" not in message:
        return message
    parts = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in message["parts"]
    ]
    return {key: value for key, value in message.items() if key != "parts"} | {"content": parts}


def _mark(marked: list[Sequence[int]], ids: Sequence[int]) -> str:
    """A new marker that stands for these ids."""
    marked.append(ids)
    return f"{MARK}{len(marked) - 1}{MARK}"


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")
