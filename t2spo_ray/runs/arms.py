"""Arms: sets of runs that differ only in their seed, or in settings that do not change what is learned."""

from collections.abc import Sequence
from contextlib import suppress

from t2spo_ray.config.schema import flatten
from t2spo_ray.errors import T2spoError
from t2spo_ray.runs.folder import WARMSTART, RunFolder

INCIDENTAL = ("run.", "wandb.", "rollout.workers", "rollout.min_workers", "rollout.max_workers", "learner.ranks")
INCIDENTAL_ENDINGS = (".cpus", ".gpus", ".threads", "_seconds")


def arm_names(runs: Sequence[RunFolder]) -> list[str]:
    """The name of each run's arm: its algorithm, and the settings that tell it from other arms of that algorithm."""
    settings = [_settings(run) for run in runs]
    names = []
    for ours in settings:
        kin = [{*other.items()} for other in settings if other["algorithm.name"] == ours["algorithm.name"]]
        apart = sorted({*ours.items()} - set.intersection(*kin))
        names.append(" ".join([ours["algorithm.name"], *map("=".join, apart)]))
    return names


def is_incidental(key: str) -> bool:
    """Whether runs that differ in this key can be one arm: it sets their seed, length, hardware or logging."""
    return key.startswith(INCIDENTAL) or key.endswith(INCIDENTAL_ENDINGS)


def _settings(run: RunFolder) -> dict[str, str]:
    """The settings that identify a run's arm.

    A policy from `t2spo warmstart` stands for that run's settings, so that each seed may have its own.
    """
    config = run.required_config()
    settings = dict(flatten(config.model_dump(mode="json")))
    folder, _, name = config.model.name.rstrip("/").rpartition("/")
    with suppress(T2spoError):  # the warm start's folder may be out of this machine's reach
        if name == WARMSTART and (source := RunFolder(folder or ".").config()):
            settings |= flatten(source.warmstart.model_dump(mode="json"), "warmstart.")
            settings["model.name"] = source.model.name
    return {key: str(value) for key, value in settings.items() if not is_incidental(key)}
