"""Finds and loads `teacher.name`: a Hugging Face model, or the policy of a run."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import torch
from transformers import AutoTokenizer, PreTrainedModel

from learner.export import chosen_round, load_merged, policy_folders
from t2spo_ray.config import Config, TeacherConfig
from t2spo_ray.errors import ConfigError, ModelError
from t2spo_ray.modeling.hub import Fetched, fetch_folder, loading
from t2spo_ray.modeling.policy import meta_policy
from t2spo_ray.modeling.vision import VisionTower, load_tower
from t2spo_ray.runs.folder import MANIFEST, RunFolder

KEY = "teacher.name"


@contextmanager
def teacher_folders(config: TeacherConfig, *, trust: bool) -> Iterator[tuple[Fetched, Path | None]]:
    """A context that gives the teacher's model, and the folder of a LoRA adapter to it if it has one."""
    assert config.name
    if not ("://" in config.name or Path(config.name, MANIFEST).expanduser().is_file()):
        yield fetch_folder(KEY, config.name, config.revision, code=trust), None
        return
    if not (config.revision or "0").isdecimal():
        raise ConfigError(f"teacher.revision: {config.name} is a run, so give a round, not {config.revision!r}")
    run = RunFolder(config.name)
    try:
        round = chosen_round(run, int(config.revision) if config.revision else None)
    except ConfigError as error:
        raise ConfigError(f"{KEY}: {error}") from None
    with policy_folders(run, round) as (base, adapter):
        yield Fetched(base, str(round)), adapter


@cache
def meta_teacher(config: TeacherConfig, *, trust: bool) -> PreTrainedModel:
    """The teacher with shapes and no values. It is kept, since a run in S3 would be downloaded for each estimate."""
    with teacher_folders(config, trust=trust) as (teacher, _):
        return meta_policy(teacher.folder, KEY, trust=trust)


def load_teacher(student: Path, config: Config, device: str) -> tuple[PreTrainedModel, VisionTower | None]:
    """The frozen teacher of the policy in the folder `student`, on the CPU and in `model.dtype`; and any tower."""
    trust = config.model.trust_remote_code
    with teacher_folders(config.teacher, trust=trust) as (teacher, adapter):
        require_same_vocabulary(student, teacher.folder, config)
        dtype = getattr(torch, config.model.dtype)
        model = load_merged(teacher.folder, adapter, dtype, KEY, trust=trust).requires_grad_(False)
        return model, load_tower(teacher.folder, config.model, device)


def require_same_vocabulary(student: Path, teacher: Path, config: Config) -> None:
    """Refuse a teacher that would read the student's token ids as other tokens. Its head may have more spare rows."""
    trust = config.model.trust_remote_code
    ours, our_rows = _vocabulary(student, "model.name", trust)
    theirs, their_rows = _vocabulary(teacher, KEY, trust)
    if differing := ours.items() ^ theirs.items():
        token, _ = min(differing, key=lambda item: item[::-1])
        fault = f"{token!r} is token {theirs.get(token, 'none')} there, and {ours.get(token, 'none')} here"
    elif their_rows < our_rows:
        fault = f"it scores {their_rows} token ids, and the policy can sample {our_rows}"
    else:
        return
    raise ModelError(
        f"{KEY}: {config.teacher.name} has another vocabulary than {config.model.name}: {fault}. "
        "Choose a teacher of the policy's own family"
    )


def _vocabulary(folder: Path, key: str, trust: bool) -> tuple[dict[str, int], int]:
    """Each token's id, and the number of ids that the model's head scores."""
    rows = meta_policy(folder, key, trust=trust).get_output_embeddings().out_features
    with loading(key, folder):
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=trust).get_vocab(), rows
