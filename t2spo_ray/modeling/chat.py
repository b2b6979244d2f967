"""Between text and tokens: a model's chat template, and the tokens that end its replies."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from t2spo_ray.errors import ModelError
from t2spo_ray.modeling.hub import loading
from t2spo_ray.modeling.replies import TAGS
from t2spo_ray.types import Tokens

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

PLACEHOLDER = "T2SPO_PROMPT"


class Chat:
    """A model's tokenizer and stop tokens. `encode_reply(text)` gives a reply's ids, with the final stop token."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", stop_ids: Sequence[int] = ()) -> None:
        if tokenizer.eos_token_id is None:
            raise ModelError("model.name: its tokenizer has no end-of-sequence token; choose a causal LM that has")
        self.tokenizer = tokenizer
        self.stop_ids = frozenset([tokenizer.eos_token_id, *stop_ids])
        self.encode_reply = lru_cache(maxsize=1 << 16)(self._encode_reply)

    @classmethod
    def load(cls, folder: Path) -> "Chat":
        """The tokenizer and the stop tokens of a model folder."""
        from transformers import AutoConfig, AutoTokenizer, GenerationConfig

        with loading("model.name", folder):
            tokenizer = AutoTokenizer.from_pretrained(folder)
            if (folder / "generation_config.json").exists():
                stop = GenerationConfig.from_pretrained(folder).eos_token_id
            else:
                stop = GenerationConfig.from_model_config(AutoConfig.from_pretrained(folder)).eos_token_id
        return cls(tokenizer, [] if stop is None else np.atleast_1d(stop).tolist())

    @cached_property
    def opens_reasoning(self) -> bool:
        """Whether the chat template ends the prompt with `<think>`, so that a reply begins inside its reasoning."""
        return bool(self.tokenizer.chat_template) and self._around_prompt[1].rstrip().endswith("<think>")

    def encode_prompt(self, text: str) -> Tokens:
        """The prompt's ids: as a user's turn where the model has a chat template, and as a plain line otherwise.

        Text that spells a control token, such as `<|im_end|>`, stays text.
        """
        plain, encode = self._as_text(text), self.tokenizer.encode
        if not self.tokenizer.chat_template:
            return np.array(encode(text + "\n", **plain), np.int32)
        if plain:
            before, after = (encode(part, add_special_tokens=False) for part in self._around_prompt)
            return np.array([*before, *encode(text, add_special_tokens=False, **plain), *after], np.int32)
        turn = [{"role": "user", "content": text}]
        return np.array(self.tokenizer.apply_chat_template(turn, add_generation_prompt=True)["input_ids"], np.int32)

    def decode(self, ids: Tokens) -> str:
        """A reply's text, without its stop tokens."""
        return self.tokenizer.decode([token for token in ids.tolist() if token not in self.stop_ids])

    def _encode_reply(self, text: str) -> tuple[int, ...]:
        if self.opens_reasoning:
            text = text.removeprefix("<think>")
        ids = self.tokenizer.encode(text, add_special_tokens=False, **self._as_text(text))
        return (*ids, self.tokenizer.eos_token_id)

    def _as_text(self, text: str) -> dict[str, bool]:
        """The tokenizer's option that keeps control tokens out, if the text spells one."""
        return {"split_special_tokens": True} if any(token in text for token in self._control_tokens) else {}

    @cached_property
    def _control_tokens(self) -> set[str]:
        return {token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special} - {*TAGS}

    @cached_property
    def _around_prompt(self) -> tuple[str, str]:
        """What the chat template writes before and after the user's text."""
        turn = [{"role": "user", "content": PLACEHOLDER}]
        before, _, after = self.tokenizer.apply_chat_template(
            turn, add_generation_prompt=True, tokenize=False
        ).partition(PLACEHOLDER)
        return before, after
