"""A run's tokenizer, and the tokens of a reply as text."""

from contextlib import suppress
from pathlib import Path

import numpy as np
from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import HFValidationError
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from t2spo_ray.config import ModelConfig
from t2spo_ray.monitoring.report.encoding import rounded
from t2spo_ray.runs.folder import WARMSTART, RunFolder
from t2spo_ray.types import Reply

FILE = "tokenizer.json"


def find_tokenizer(run: RunFolder, model: ModelConfig) -> Tokenizer | None:
    """The tokenizer in the run's folder, or else the model's if it is on this machine. No code is run or fetched."""
    for folder in [*map(run.checkpoint, run.checkpoints()), WARMSTART]:
        if content := run.store.read(f"{folder}/{FILE}"):
            return Tokenizer.from_buffer(content)
    if (file := Path(model.name, FILE).expanduser()).is_file():
        return Tokenizer.from_file(str(file))
    revision = (run.manifest() or {}).get("policy", {}).get("revision") or model.revision
    with suppress(HFValidationError):  # a folder that is gone, or a model behind an API
        if isinstance(cached := try_to_load_from_cache(model.name, FILE, revision=revision), str):
            return Tokenizer.from_file(cached)
    return None


def marked(reply: Reply, tokenizer: Tokenizer, advantages: list[float] | None) -> list[tuple[str, int, float | None]]:
    """For each token: its text, whether the policy had a choice, and its own advantage. A character is never split."""
    stream = DecodeStream(skip_special_tokens=False)
    texts = [stream.step(tokenizer, token) for token in reply.ids.tolist()]
    chosen = [len(mask) > 1 for mask in reply.allowed] if reply.allowed else [True] * len(texts)
    own = np.nan_to_num(advantages).tolist() if advantages else [0.0] * len(texts)
    found = []
    start = 0
    for end, text in enumerate(texts, 1):
        if text or end == len(texts):
            piece = text or "\N{REPLACEMENT CHARACTER}"
            found.append((piece, int(any(chosen[start:end])), rounded(sum(own[start:end]))))
            start = end
    return found
