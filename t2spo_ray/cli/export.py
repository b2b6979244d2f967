"""`t2spo export`."""

from pathlib import Path

from envs.data.folders import build_once, is_filled
from t2spo_ray.errors import ConfigError
from t2spo_ray.monitoring.best import asked_round, describe_best
from t2spo_ray.runs.folder import RunFolder


def export(location: str, out: Path | None, round: int | None, *, merge: bool, best: bool = False) -> str:
    """Write a round's policy into a new folder, and return what to tell the user."""
    run = RunFolder(location)
    config = run.required_config()
    round = asked_round(run, round, best=best)
    from learner import export
    from t2spo_ray.method.estimator.checkpoint import licence_notice

    chosen = export.chosen_round(run, round)
    out = (out or Path(f"{run.name}-round-{chosen}")).expanduser()
    if out.is_file() or is_filled(out):
        raise ConfigError(f"{out} already exists, and is never overwritten. Choose a new folder")
    build_once(out, lambda folder: export.export(run, chosen, folder, merge=merge))
    adapter = config.learner.lora.rank and chosen and not merge
    told = f"wrote round {chosen} to {out}" + (", as a LoRA adapter; --merge gives a whole model" if adapter else "")
    if best:
        told += f"\n{describe_best(run, chosen)}"
    manifest = run.manifest() or {}
    notice = licence_notice([manifest, *manifest.get("resumes", ())]) if chosen else ""
    return f"{told}\nlicence: {notice}" if notice else told
