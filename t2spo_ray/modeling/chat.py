"""Between text and tokens: a model's chat template, and the tokens that end its replies."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from jinja2 import TemplateError

from t2spo_ray.config import Config, ModelConfig
from t2spo_ray.errors import ModelError
from t2spo_ray.modeling.hub import loading
from t2spo_ray.modeling.lines import LineEncoder
from t2spo_ray.modeling.processor import Processor, why_no_images
from t2spo_ray.modeling.replies import TAGS
from t2spo_ray.types import Message, Tokens, ToolSchema

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

PLACEHOLDER = "T2SPO_PROMPT"
LEADING_REASONING = re.compile(r"\s*<think>(.*?)(?:</think>\s*|\Z)", re.DOTALL)


class TemplateRefusal(ModelError):
    """The chat template cannot show some messages or tools."""


class Chat:
    """A model's tokenizer and stop tokens. `encode_reply(text)` gives a reply's ids, with the final stop token."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", stop_ids: Sequence[int] = ()) -> None:
        if tokenizer.eos_token_id is None:
            raise ModelError("model.name: its tokenizer has no end-of-sequence token; choose a causal LM that has")
        self.tokenizer = tokenizer
        self.stop_ids = frozenset([tokenizer.eos_token_id, *stop_ids])
        self.model_type = ""
        """transformers' name for the model's architecture, if the chat template is the model's own."""
        self.processor: Processor | None = None
        self.why_no_images: str | None = "it was built from text"
        self._template_args: Mapping[str, Any] = {}
        self.encode_reply = lru_cache(maxsize=1 << 16)(self._encode_reply)

    @classmethod
    def load(cls, folder: Path, config: Config | None = None) -> "Chat":
        """The tokenizer and the stop tokens of a model folder, with a run's settings for the chat template."""
        from transformers import AutoConfig, AutoTokenizer, GenerationConfig

        trust = {"trust_remote_code": bool(config and config.model.trust_remote_code)}
        with loading("model.name", folder):
            model, tokenizer = (kind.from_pretrained(folder, **trust) for kind in (AutoConfig, AutoTokenizer))
            if (folder / "generation_config.json").exists():
                stop = GenerationConfig.from_pretrained(folder).eos_token_id
            else:
                stop = GenerationConfig.from_model_config(model).eos_token_id
        chat = cls(tokenizer, [] if stop is None else np.atleast_1d(stop).tolist())
        chat.model_type = model.model_type
        settings = config.model if config else ModelConfig()
        chat.why_no_images = why_no_images(folder, settings)
        if not chat.why_no_images:
            chat.processor = Processor(folder, settings)
            tokenizer.chat_template = chat.processor.inner.chat_template or tokenizer.chat_template
        elif settings.processor:
            raise ModelError(f"model.processor is set, but model.name takes no images: {chat.why_no_images}")
        return chat.with_template(config.model.chat_template, config.env.template_args) if config else chat

    def with_template(self, name: str | None, arguments: Mapping[str, Any]) -> "Chat":
        """This object, with the bundled chat template of that name if any, and with arguments for its template."""
        if name:
            source = Path(__file__).with_name(f"{name}.jinja").read_text(encoding="utf-8")
            self.tokenizer.chat_template = f"{{%- set image = {json.dumps(self._image_text())} %}}\n{source}"
            self.tokenizer.response_template = None
            self.model_type = ""
        self._template_args = arguments
        return self

    @cached_property
    def opens_reasoning(self) -> bool:
        """Whether the chat template ends the prompt with `<think>`, so that a reply begins inside its reasoning."""
        return self.reply_opening.rstrip().endswith("<think>")

    @property
    def reasons(self) -> bool:
        """Whether the chat template is that of a model which reasons in think tags."""
        return "think>" in str(self.tokenizer.chat_template)

    def split_reasoning(self, reply: str) -> tuple[str | None, str]:
        """The reasoning that a reply begins with, if any, and the rest. A later `<think>` is only text."""
        opened = "<think>" * self.opens_reasoning + reply
        match = LEADING_REASONING.match(opened)
        return (match[1].strip(), opened[match.end() :]) if match else (None, reply)

    @property
    def reply_opening(self) -> str:
        """What the chat template writes between a user's text and the reply."""
        return self._around_prompt[1] if self.tokenizer.chat_template else ""

    def render(self, messages: Sequence[Message], tools: Sequence[ToolSchema] = (), *, prompt: bool = True) -> str:
        """The messages in the chat template. A `prompt` ends with the opening of a reply."""
        if not self.tokenizer.chat_template:
            raise TemplateRefusal(
                "model.name has no chat template, which a conversation, a system prompt and tools need. "
                "Choose a chat model, or set model.chat_template=hermes"
            )
        options = {"tools": [*tools] or None, "add_generation_prompt": prompt, "tokenize": False}
        if self.processor:  # some of these templates show nothing of a content that is a plain text
            messages = [each | {"content": _as_parts(each["content"])} for each in messages]
        try:
            return self.tokenizer.apply_chat_template([*messages], **{**self._template_args, **options})
        except (TemplateError, TypeError) as error:
            raise TemplateRefusal(f"the chat template of model.name refuses these messages: {error}") from error

    def encode_prompt(self, text: str) -> Tokens:
        """The prompt's ids: as a user's turn where the model has a chat template, and as a plain line otherwise.

        Text that spells a control token, such as `<|im_end|>`, stays text.
        """
        plain = self._as_text(text)
        encode = self.tokenizer.encode
        if not self.tokenizer.chat_template:
            return np.array(encode(text + "\n", **plain), np.int32)
        if plain:
            before, after = (encode(part, add_special_tokens=False) for part in self._around_prompt)
            return np.array([*before, *encode(text, add_special_tokens=False, **plain), *after], np.int32)
        return np.array(self.encode_rendered(self.render([{"role": "user", "content": text}])), np.int32)

    @cached_property
    def encode_rendered(self) -> LineEncoder:
        """The function that gives the ids of what the chat template wrote, control tokens included."""
        return LineEncoder(self.tokenizer)

    def encode_text(self, text: str) -> list[int]:
        """The ids of some text, none of which is a control token."""
        return self.tokenizer.encode(text, add_special_tokens=False, **self._as_text(text))

    def encode_inside(self, text: str, *, as_text: bool = False) -> list[int]:
        """The ids of a text that follows other tokens. Some tokenizers would put a space before a text's start."""
        options = {"add_special_tokens": False} | (self._as_text(text) if as_text else {})
        start = self.tokenizer.encode("\n", **options)
        ids = self.tokenizer.encode("\n" + text, **options)
        return ids[len(start) :] if ids[: len(start)] == start else self.tokenizer.encode(text, **options)

    def decode(self, ids: Tokens) -> str:
        """A reply's text, without its stop tokens."""
        return self.tokenizer.decode([token for token in ids.tolist() if token not in self.stop_ids])

    def _image_text(self) -> str:
        """What the chat template writes for an image. It is empty for a model that takes none."""
        if not self.processor:
            return ""
        (text,) = _as_parts(PLACEHOLDER)
        return self.render([{"role": "user", "content": [text, {"type": "image"}, text]}]).split(PLACEHOLDER)[1]

    def _encode_reply(self, text: str) -> tuple[int, ...]:
        if self.opens_reasoning:
            text = text.removeprefix("<think>")
        return (*self.encode_text(text), self.tokenizer.eos_token_id)

    def _as_text(self, text: str) -> dict[str, bool]:
        """The tokenizer's option that keeps control tokens out, if the text spells one."""
        return {"split_special_tokens": True} if any(token in text for token in self.control_tokens) else {}

    @cached_property
    def control_tokens(self) -> set[str]:
        """The special tokens, which text from outside must not become."""
        return {token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special} - {*TAGS}

    @cached_property
    def _around_prompt(self) -> tuple[str, str]:
        """What the chat template writes before and after the user's text."""
        before, _, after = self.render([{"role": "user", "content": PLACEHOLDER}]).partition(PLACEHOLDER)
        return before, after


def _as_parts(content: str | list[dict[str, str]]) -> list[dict[str, str]]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content
