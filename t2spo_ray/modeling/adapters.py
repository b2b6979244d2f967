"""LoRA adapters, merged into the model that they were trained on."""

import hashlib
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from filelock import FileLock
from huggingface_hub import cached_assets_path
from peft import PeftConfig, PeftModel
from transformers import AutoTokenizer, PreTrainedModel

from t2spo_ray.errors import ModelError
from t2spo_ray.modeling.hub import Fetched, fetch_folder, loading
from t2spo_ray.modeling.policy import is_multimodal, load_policy


def load_adapted(base: Path, adapter: Path, key: str, *, trust: bool) -> PreTrainedModel:
    """A model with an adapter merged into it, in float32 on the CPU."""
    model = load_policy(base, "cpu", torch.float32, key, trust=trust)
    with loading(key, adapter):
        return PeftModel.from_pretrained(model, adapter).merge_and_unload()


def as_whole_model(key: str, adapter: Fetched, *, trust: bool) -> Fetched:
    """The adapter merged into its base. Each machine does that once, and keeps it in Hugging Face's cache."""
    with loading(key, adapter.folder):
        named = PeftConfig.from_pretrained(adapter.folder)
    origin = f"{key}: base_model_name_or_path in {adapter.folder}/adapter_config.json"
    if Path(named.base_model_name_or_path or adapter.folder).resolve() == adapter.folder.resolve():
        raise ModelError(f"{origin} must name the model that the adapter was trained on")
    base = fetch_folder(origin, named.base_model_name_or_path, named.revision, code=trust)
    if is_multimodal(base.folder, trust=trust):
        raise ModelError(
            f"{key}: {adapter.folder} adapts a multimodal model. Merge it first, as `t2spo export --merge` does"
        )
    files = sorted(file for each in (adapter, base) for file in each.folder.resolve().iterdir() if file.is_file())
    stamps = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    merged = cached_assets_path("t2spo", "merged") / hashlib.sha256(ascii(stamps).encode()).hexdigest()[:16]
    with FileLock(f"{merged}.lock"), TemporaryDirectory(dir=merged.parent) as scratch:
        if not merged.exists():
            load_adapted(base.folder, adapter.folder, key, trust=trust).save_pretrained(draft := Path(scratch, "model"))
            words = adapter.folder if (adapter.folder / "tokenizer_config.json").is_file() else base.folder
            with loading(key, words):
                AutoTokenizer.from_pretrained(words, trust_remote_code=trust).save_pretrained(draft)
            draft.rename(merged)
    return Fetched(merged, adapter.revision, (base, adapter))
