"""The rules for resuming: which settings and files may differ from those that a run began with."""

from collections.abc import Mapping
from pathlib import Path

from t2spo_ray.config import Config
from t2spo_ray.config.loading import over_stored, with_settings
from t2spo_ray.config.schema import flatten
from t2spo_ray.errors import ConfigError
from t2spo_ray.modeling.hub import sha256
from t2spo_ray.runs.folder import Manifest

FIXED = {
    "the weights and their reference": ("model.name", "model.revision", "model.tiny.", "learner.lora.", "warmstart."),
    "the prompts": ("model.chat_template", "model.processor."),
    "the success history": (
        "algorithm.name",
        "algorithm.feedback",
        "estimator.name",
        "estimator.checkpoint",
        "estimator.features",
        "estimator.encoder",
        "estimator.encoder_revision",
        "estimator.state_fields",
    ),
    "the task stream": ("run.seed", "rollout.tasks"),
    "the environment": ("env.",),
}
"""Keys, and sections with a final dot, by what a change to them would corrupt."""
FREE = ("env.data", "env.engine", "env.processes", "env.window", "env.success_threshold")
"""Data may move, as its content is compared through the manifest. A prompt that is too long needs a lower window."""
CONTENTS = {
    "model.name": "policy.sha256",
    "teacher.name": "teacher.sha256",
    "estimator.encoder": "encoder.sha256",
    "estimator.checkpoint": "estimator.sha256",
    "env.name": "env.sha256",
    "env.prompt": "env.prompt_sha256",
    "algorithm.name": "algorithm.sha256",
    "env.tasks": "env.rows_sha256",
    "env.data": "env.tasks_sha256",
}
"""Keys that name files, and where the manifest has their hash."""

Changes = dict[str, tuple[object, object]]


def resumed_config(config: Config, saved: Config, manifest: Manifest) -> Config:
    """The config to resume with: the saved one, under what the user set."""
    recipes = [job["recipe"] for job in [manifest, *manifest.get("resumes", ())] if "recipe" in job]
    return with_saved_revisions(over_stored(config, saved, recipes), saved)


def with_saved_revisions(config: Config, saved: Config) -> Config:
    """The config with its models pinned to the saved run's commits, since a branch may have moved on."""
    pins = {}
    if config.model.name == saved.model.name and not _is_commit(config.model.revision):
        pins["model.revision"] = saved.model.revision
    if config.estimator.encoder == saved.estimator.encoder and not _is_commit(config.estimator.encoder_revision):
        pins["estimator.encoder_revision"] = saved.estimator.encoder_revision
    if config.teacher.name != saved.teacher.name:  # the stored revision is the earlier teacher's
        pins["teacher.revision"] = config.origin.typed.get("teacher", {}).get("revision")
    elif not (_is_commit(config.teacher.revision) or (config.teacher.revision or "").isdecimal()):
        pins["teacher.revision"] = saved.teacher.revision
    return with_settings(config, pins)


def changed_settings(config: Config, saved: Config) -> Changes:
    """The settings that differ, each with its old and new value."""
    old, new = (dict(flatten(each.model_dump(mode="json"))) for each in (saved, config))
    return {key: (old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)}


def checked_changes(config: Config, saved: Config) -> Changes:
    """The settings that a resume changes. One that would corrupt the run is refused."""
    changes = changed_settings(config, saved)
    _refuse(
        {
            key: f"{key} was {before!r} and is now {after!r}, which would corrupt {victim}"
            for key, (before, after) in changes.items()
            for victim, keys in FIXED.items()
            if key not in FREE and any(key == name or (name[-1] == "." and key.startswith(name)) for name in keys)
        },
        config,
    )
    return {key: values for key, values in changes.items() if key not in ("run.resume", "run.accept_changes")}


def require_same_contents(manifest: Manifest, saved: Manifest, config: Config) -> None:
    """Refuse a resume if a file that the config names has another hash than in the saved manifest."""

    def at(tree: Manifest, path: str) -> object:
        section, name = path.split(".")
        return tree.get(section, {}).get(name)

    changed = [key for key, path in CONTENTS.items() if at(manifest, path) != at(saved, path)]
    if at(saved, "env.data_sha256") not in (None, at(manifest, "env.data_sha256")):
        changed.append("env.data")
    _refuse({key: f"what {key} names has other content than when the run began" for key in changed}, config)


def require_same_files(manifest: Manifest, played: Mapping[str, str], changes: Changes, config: Config) -> None:
    """Refuse a resume if one of the user's modules or data files is not as the last job found it.

    `played` has the hashes of the files that its episodes read.
    """
    by_episodes = {"files": {"env.reward" if config.env.reward else "env.name": played}}
    edited = edited_files(by_episodes) | edited_files([manifest, *manifest.get("resumes", ())][-1])
    _refuse(
        {key: f"{file} has changed since the run began" for key, file in edited.items() if key not in changes}, config
    )


def edited_files(job: Manifest) -> dict[str, str]:
    """By config key, a file of the user's that is gone or has other content than a job recorded."""
    return {
        key: file
        for key, hashes in job.get("files", {}).items()
        for file, recorded in hashes.items()
        if not Path(file).is_file() or sha256(Path(file)) != recorded
    }


def _refuse(faults: Mapping[str, str], config: Config) -> None:
    if keys := [key for key in faults if key not in config.run.accept_changes]:
        accepted = ",".join([*config.run.accept_changes, *keys])
        raise ConfigError(
            "".join(f"cannot resume: {faults[key]}.\n" for key in keys) + "Change it back, or start a new run. If you "
            f"are sure that it does no harm, such as a moved folder, add run.accept_changes=[{accepted}]"
        )


def _is_commit(revision: str | None) -> bool:
    return len(revision or "") == 40
