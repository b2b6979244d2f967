"""Between text and tokens: a model's chat template, and the tokens that end its replies."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from t2spo_ray.errors import ModelError
from t2spo_ray.modeling.hub import loading
from t2spo_ray.types import Tokens

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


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
        from transformers import AutoTokenizer, GenerationConfig

        with loading("model.name", folder):
            tokenizer = AutoTokenizer.from_pretrained(folder)
            declared = (folder / "generation_config.json").exists()
            stop = GenerationConfig.from_pretrained(folder).eos_token_id if declared else None
        return cls(tokenizer, [] if stop is None else np.atleast_1d(stop).tolist())

    def encode_prompt(self, text: str) -> Tokens:
        """The prompt's ids: as a user's turn where the model has a chat template, and as a plain line otherwise."""
        if not self.tokenizer.chat_template:
            return np.array(self.tokenizer.encode(text + "\n"), np.int32)
        turn = [{"role": "user", "content": text}]
        return np.array(self.tokenizer.apply_chat_template(turn, add_generation_prompt=True)["input_ids"], np.int32)

    def decode(self, ids: Tokens) -> str:
        """A reply's text, without its stop tokens."""
        return self.tokenizer.decode([token for token in ids.tolist() if token not in self.stop_ids])

    def _encode_reply(self, text: str) -> tuple[int, ...]:
        return (*self.tokenizer.encode(text, add_special_tokens=False), self.tokenizer.eos_token_id)
