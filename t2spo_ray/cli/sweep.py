"""`t2spo sweep`."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from t2spo_ray.cli.commands import refuse_unknown_names
from t2spo_ray.errors import ConfigError
from t2spo_ray.runs.folder import RunFolder
from t2spo_ray.studies.grid import grid


def sweep(recipe: str, overrides: Sequence[str], jobs: int, address: str | None) -> str:
    """Train a grid, and return its comparison."""
    points = grid(recipe, overrides)
    if not all(point.config.eval.every and point.config.run.rounds for point in points):
        raise ConfigError("a sweep compares held-out curves, so eval.every and run.rounds must be above 0")
    if any(point.config.eval.patience for point in points):
        raise ConfigError(
            "a sweep compares curves of one length, so its runs cannot stop early. Set eval.patience=null"
        )
    if address and not points[0].config.run.dir:
        raise ConfigError("with --address, set run.dir to a folder that this machine and every node can see")
    for point in points:
        refuse_unknown_names(point.config)
    from actors.driver.jobs import LocalJob, RayJob
    from actors.driver.sweep import Sweep
    from t2spo_ray.cli.studies import compare
    from t2spo_ray.monitoring.terminal import Terminal

    root = RunFolder(points[0].config.run.dir or f"runs/sweep-{Path(recipe).stem}")
    runs = Sweep(recipe, points, root, partial(RayJob, address) if address else LocalJob, jobs, Terminal().say).run()
    return compare([*map(str, runs)], None, Path("." if "://" in str(root) else str(root), "compare.svg"))
