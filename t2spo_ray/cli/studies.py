"""`t2spo study` and `compare`. Each function returns what to print."""

from collections.abc import Sequence
from pathlib import Path

import envs
from envs.recorded import recorded, with_states
from t2spo_ray.config import Config
from t2spo_ray.config.loading import load_config, override, with_settings
from t2spo_ray.errors import ConfigError
from t2spo_ray.method.registry import algorithm_needs, resolved
from t2spo_ray.runs.folder import RunFolder
from t2spo_ray.studies.intervals import over_seeds
from t2spo_ray.studies.tables import table


def estimator(sources: Sequence[str], overrides: Sequence[str], sizes: Sequence[int], seeds: int) -> str:
    """The table of `t2spo study estimator`."""
    from t2spo_ray.method.estimator.checkpoint import describe_estimator
    from t2spo_ray.studies.estimator import study

    config = override(_own_config(sources[0]) or load_config(), overrides)
    if not algorithm_needs(config).estimator:
        raise ConfigError(f"{config.algorithm.name} has no estimator. Add algorithm.name=t2spo-gae or t2spo")
    if config.estimator.features == "hidden":
        raise ConfigError("this study has no policy to read hidden states from. Use estimator.features=words")
    if resolved(config).estimator.features == "hidden":
        config = with_settings(config, {"estimator.features": "words"})
    fields = config.estimator.state_fields
    prompter = envs.load(config.env).prompter(think=False)
    episodes = [with_states(each, prompter, fields) for source in sources for each in recorded(source)]
    errors = study(episodes, config, sizes, seeds)
    rows = [[name, *(f"{over_seeds(errors[size][name]):.3g}" for size in errors)] for name in errors[sizes[0]]]
    used = describe_estimator(config.estimator.model_copy(update={"name": "tabpfn"}))
    state = f"{', '.join(fields)}; {config.estimator.svd_dims} components"
    return (
        f"{table(['regressor', *(f'M = {size} rows' for size in errors)], rows)}\n\n"
        f"Mean absolute error on the labels of {config.algorithm.name}, with 95% intervals over {seeds} splits by task "
        f"of {len(episodes)} episodes.\n"
        f"State: {'words' if config.estimator.features == 'words' else state}.\n"
        f"Checkpoint by {used['maker']}, revision {used['revision'] or 'none'}, SHA-256 {used['sha256']}."
    )


def compare(runs: Sequence[str], level: float | None, file: Path) -> str:
    """The table of `t2spo compare`. The plot goes to `file`."""
    from t2spo_ray.studies.compare import arms, plot, summary

    found = arms([RunFolder(run) for run in runs])
    plot(found, file)
    return f"{summary(found, level)}\n\nMeans over seeds, with 95% intervals. The plot is {file}"


def _own_config(source: str) -> Config | None:
    return None if Path(source).is_file() else RunFolder(source).config()
