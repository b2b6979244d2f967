"""A run's policy as a folder that transformers and vLLM load."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from peft import PeftConfig
from transformers import PreTrainedModel

from learner.precision import cast_parameters
from t2spo_ray.config import Config
from t2spo_ray.errors import ConfigError
from t2spo_ray.modeling.adapters import load_adapted
from t2spo_ray.modeling.chat import Chat
from t2spo_ray.modeling.hub import fetch_policy
from t2spo_ray.modeling.policy import is_multimodal, load_policy
from t2spo_ray.modeling.vision import load_tower, save_whole
from t2spo_ray.runs.folder import MARKER, WARMSTART, RunFolder

TRAINING_STATE = ("optimizer", "memory", "critic")


def export(run: RunFolder, round: int, out: Path, *, merge: bool) -> None:
    """Write a round's policy into an existing folder. Round 0 is the policy before training.

    Without `merge`, a LoRA run gives its adapter, which names its base.
    """
    config = run.required_config()
    if round and config.learner.lora.rank and not merge:
        _export_adapter(run, round, out, config)
        return
    dtype = getattr(torch, config.model.dtype)  # the precision that the engines sampled in
    with policy_folders(run, round) as (base, adapter):
        key = "run.dir" if config.warmstart.steps or (round and not adapter) else "model.name"
        model = load_merged(base, adapter, dtype, key, trust=config.model.trust_remote_code)
        save_whole(model, load_tower(base, config.model), out)
        Chat.load(base, config).tokenizer.save_pretrained(out)


@contextmanager
def policy_folders(run: RunFolder, round: int) -> Iterator[tuple[Path, Path | None]]:
    """A context that gives a round's policy: the folder of a whole model, and that of any LoRA adapter to it."""
    config = run.required_config()
    with ExitStack() as stack:
        trained = stack.enter_context(run.store.reading(run.checkpoint(round), TRAINING_STATE)) if round else None
        if trained and not config.learner.lora.rank:
            yield trained, None
        elif config.warmstart.steps:
            yield stack.enter_context(run.store.reading(WARMSTART)), trained
        else:
            yield fetch_policy(config.model).folder, trained


def load_merged(base: Path, adapter: Path | None, dtype: torch.dtype, key: str, *, trust: bool) -> PreTrainedModel:
    """A model in `dtype` on the CPU. An adapter is merged into it first, in float32."""
    model = (
        load_adapted(base, adapter, key, trust=trust) if adapter else load_policy(base, "cpu", dtype, key, trust=trust)
    )
    cast_parameters(model, dtype)
    return model


def chosen_round(run: RunFolder, asked: int | None) -> int:
    """The round that was asked for, if it has a checkpoint, and by default the last that has."""
    rounds = [*run.whole_checkpoints()]
    if asked == 0 or (asked is None and not rounds and run.progress(WARMSTART)):
        return 0
    if not rounds or (asked is not None and asked not in rounds):
        raise ConfigError(f"{run} has no such checkpoint. It has these rounds: {', '.join(map(str, rounds)) or 'none'}")
    return asked or rounds[-1]


def _export_adapter(run: RunFolder, round: int, out: Path, config: Config) -> None:
    if config.warmstart.steps:
        if "://" in str(run):
            raise ConfigError(f"this adapter's base is {run}/{WARMSTART}, where peft cannot load it. Add --merge")
    elif fetch_policy(config.model).parts:
        raise ConfigError(
            f"this adapter's base, {config.model.name}, is an adapter too, which peft cannot load. Add --merge"
        )
    elif is_multimodal(fetch_policy(config.model).folder, trust=config.model.trust_remote_code):
        raise ConfigError(f"this adapter fits only the language model within {config.model.name}. Add --merge")
    with run.store.reading(run.checkpoint(round), without=TRAINING_STATE) as folder:
        shutil.copytree(folder, out, ignore=shutil.ignore_patterns(*TRAINING_STATE, MARKER), dirs_exist_ok=True)
    adapter = PeftConfig.from_pretrained(out)
    adapter.revision = None if config.warmstart.steps else config.model.revision
    adapter.save_pretrained(out)
