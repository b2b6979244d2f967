"""Which runs have the same warm start, and copying it from one to another."""

import shutil

from t2spo_ray.config import Config
from t2spo_ray.config.schema import flatten
from t2spo_ray.errors import ConfigError
from t2spo_ray.runs.folder import MARKER, WARMSTART, Progress, RunFolder
from t2spo_ray.runs.resume import edited_files

SETTINGS = (
    "env.",
    "model.",
    "warmstart.",
    "learner.lora.",
    "learner.weight_decay",
    "learner.max_grad_norm",
    "run.seed",
    "rollout.constrained",
    "rollout.max_prompt_tokens",
)
"""The keys that a warm start depends on, by their beginnings."""
CONTENTS = ("env", "policy")
"""The manifest's entries that have the hashes of what it read."""


def warm_start_settings(config: Config) -> dict[str, object]:
    """The settings that decide a config's warm start."""
    return {key: value for key, value in flatten(config.model_dump(mode="json")) if key.startswith(SETTINGS)}


def copy_warm_start(source: RunFolder, run: RunFolder) -> None:
    """Give a run the warm start of another, unless it would have trained a different one."""
    if not source.progress(WARMSTART):
        raise ConfigError(f"run.warmstart_from: {source} has no finished warm start")
    theirs, ours = (
        warm_start_settings(each.required_config())
        | {f"the content of its {name}": (each.manifest() or {}).get(name) for name in CONTENTS}
        for each in (source, run)
    )
    if other := [key for key in theirs | ours if theirs.get(key) != ours.get(key)]:
        raise ConfigError(f"run.warmstart_from: {source} differs from this run in {other[0]}")
    edited = [file for key, file in edited_files(source.manifest() or {}).items() if key.startswith(SETTINGS)]
    if edited:
        raise ConfigError(f"run.warmstart_from: {edited[0]} has changed since {source} began")
    with (
        run.new_checkpoint(WARMSTART, Progress()) as draft,
        source.store.reading(WARMSTART) as made,
        run.store.writing(draft) as copy,
    ):
        shutil.copytree(made, copy, ignore=shutil.ignore_patterns(MARKER), dirs_exist_ok=True)
