"""Says which round is a run's best, and what its figure is worth."""

import shlex

from t2spo_ray.errors import ConfigError
from t2spo_ray.monitoring.metrics import outcome
from t2spo_ray.runs.folder import RunFolder


def asked_round(run: RunFolder, round: int | None, *, best: bool) -> int | None:
    """The round that a command's `--round` or `--best` names, if any."""
    if best and round is not None:
        raise ConfigError("give --best or --round, not both")
    if best and (round := run.best()) is None:
        raise ConfigError(f"--best: no checkpoint of {run} was evaluated. Give --round, or nothing for the last one")
    return round


def describe_best(run: RunFolder, round: int) -> str:
    """The best round's result, and how to get a test score in its place."""
    config = run.required_config()
    split = config.held_out_split
    (line,) = (line for line in run.metrics() if line["round"] == round)
    found = f"the best is round {round}, with {outcome(line, 'eval')} on {split}"
    found += ". That split chose it, so this is no test score"
    test = "valid_unseen" if config.env.name == "alfworld" else "test"
    if split == test:
        return f"{found}, and is likely too high. To choose on other tasks, set env.tasks.valid or eval.split"
    if config.env.tasks.given and not config.env.tasks.test:
        return f"{found}. For one: t2spo eval {shlex.quote(str(run))} --best eval.split=test env.tasks.test=FILE"
    return f"{found}. For one: t2spo eval {shlex.quote(str(run))} --best eval.split={test}"
