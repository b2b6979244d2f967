"""A run's policy as a folder that transformers and vLLM load."""

import shutil
from pathlib import Path

import torch
from peft import PeftConfig, PeftModel

from t2spo_ray.config import Config
from t2spo_ray.errors import ConfigError
from t2spo_ray.modeling.chat import Chat
from t2spo_ray.modeling.hub import fetch_policy, loading
from t2spo_ray.modeling.policy import is_multimodal, load_policy
from t2spo_ray.runs.folder import MARKER, WARMSTART, RunFolder

TRAINING_STATE = ("optimizer", "memory", "critic")


def export(run: RunFolder, round: int, out: Path, *, merge: bool) -> None:
    """Write a round's policy into an existing folder. Round 0 is the policy before training.

    Without `merge`, a LoRA run gives its adapter, which names its base.
    """
    config = run.required_config()
    if not round:
        _write(*_load_start(run, config), out, config)
        return
    if config.learner.lora.rank and not merge:
        _require_loadable_base(run, config)
    with run.store.reading(run.checkpoint(round), without=TRAINING_STATE) as folder:
        if not config.learner.lora.rank:
            _write(*_load(folder, "run.dir", config), out, config)
        elif merge:
            base, chat = _load_start(run, config)
            with loading("run.dir", folder):
                merged = PeftModel.from_pretrained(base, folder).merge_and_unload()
            _write(merged, chat, out, config)
        else:
            skipped = shutil.ignore_patterns(*TRAINING_STATE, MARKER)
            shutil.copytree(folder, out, ignore=skipped, dirs_exist_ok=True)
            adapter = PeftConfig.from_pretrained(out)
            adapter.revision = None if config.warmstart.steps else config.model.revision
            adapter.save_pretrained(out)


def chosen_round(run: RunFolder, asked: int | None) -> int:
    """The round that was asked for, if it has a checkpoint, and by default the last that has."""
    rounds = [round for round in run.checkpoints() if run.progress(run.checkpoint(round))]
    if asked == 0 or (asked is None and not rounds and run.progress(WARMSTART)):
        return 0
    if not rounds or (asked is not None and asked not in rounds):
        raise ConfigError(f"{run} has no such checkpoint. It has these rounds: {', '.join(map(str, rounds)) or 'none'}")
    return asked or rounds[-1]


def _require_loadable_base(run: RunFolder, config: Config) -> None:
    if config.warmstart.steps:
        if "://" in str(run):
            raise ConfigError(f"this adapter's base is {run}/{WARMSTART}, where peft cannot load it. Add --merge")
    elif is_multimodal(fetch_policy(config.model).folder, trust=config.model.trust_remote_code):
        raise ConfigError(f"this adapter fits only the language model within {config.model.name}. Add --merge")


def _load_start(run: RunFolder, config: Config) -> tuple[torch.nn.Module, Chat]:
    if config.warmstart.steps:
        with run.store.reading(WARMSTART) as folder:
            return _load(folder, "run.dir", config)
    return _load(fetch_policy(config.model).folder, "model.name", config)


def _load(folder: Path, key: str, config: Config) -> tuple[torch.nn.Module, Chat]:
    return load_policy(folder, "cpu", key=key, trust=config.model.trust_remote_code), Chat.load(folder, config)


def _write(model: torch.nn.Module, chat: Chat, out: Path, config: Config) -> None:
    """Save a model and its tokenizer, in the precision that the engines sampled in."""
    model.to(getattr(torch, config.model.dtype)).save_pretrained(out)  # type: ignore[operator]
    chat.tokenizer.save_pretrained(out)
