"""`t2spo study`, `eval` and `compare`. Each function returns what to print."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory

import envs
from envs.recorded import recorded, with_states
from t2spo_ray.config import TINY, Config
from t2spo_ray.config.loading import load_config, override, with_settings
from t2spo_ray.errors import ConfigError
from t2spo_ray.method.registry import algorithm_needs, resolved
from t2spo_ray.runs.folder import MANIFEST, RunFolder
from t2spo_ray.studies.intervals import over_seeds
from t2spo_ray.studies.scores import score_tasks
from t2spo_ray.studies.tables import table
from t2spo_ray.types import Episode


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


def evaluate(policy: str, recipe: str | None, overrides: Sequence[str], round: int | None, *, as_json: bool) -> str:
    """A policy's success by task type. `policy` is a run folder, a checkpoint in one, or any Hugging Face model."""
    from actors.driver.evaluate import evaluate
    from learner.export import chosen_round, export
    from t2spo_ray.modeling.hub import fetch_policy

    run, named = _run_of(policy)
    if not (run or recipe):
        raise ConfigError(f"{policy} is not from a run folder, so name a recipe to play it in, such as alfworld-1.5b")
    if round is not None and (not run or named is not None):
        raise ConfigError("--round chooses among the checkpoints of a run folder; name that folder")
    if run:
        config = override(load_config(recipe) if recipe else run.required_config(), overrides)
        round = chosen_round(run, round if named is None else named)
        with TemporaryDirectory() as folder:
            export(run, round, Path(folder), merge=True)
            episodes = evaluate(Path(folder), config, round, run.required_config())
    else:
        config = load_config(recipe, [*overrides, f"model.name={policy}"])
        if policy == TINY:
            raise ConfigError("`tiny` is made by a warm start; name that run's folder")
        episodes = evaluate(fetch_policy(config.model).folder, config)
    return _by_task_type(episodes, config, as_json=as_json)


def compare(runs: Sequence[str], level: float | None, file: Path) -> str:
    """The table of `t2spo compare`. The plot goes to `file`."""
    from t2spo_ray.studies.compare import arms, plot, summary

    found = arms([RunFolder(run) for run in runs])
    plot(found, file)
    return f"{summary(found, level)}\n\nMeans over seeds, with 95% intervals. The plot is {file}"


def _own_config(source: str) -> Config | None:
    return None if Path(source).is_file() else RunFolder(source).config()


def _run_of(policy: str) -> tuple[RunFolder | None, int | None]:
    """The run that holds a policy, if any, and the round that its name gives."""
    inside, _, name = policy.rstrip("/").rpartition("/")
    places: list[tuple[str, int | None]] = [(policy, None)]
    if name == "warmstart":
        places = [(inside or ".", 0), *places]
    elif name.removeprefix("round-").isdecimal() and inside.endswith("checkpoints"):
        places = [(inside.removesuffix("checkpoints") or ".", int(name.removeprefix("round-")))]
    runs = ((RunFolder(place), round) for place, round in places)
    return next((found for found in runs if found[0].store.read(MANIFEST)), (None, None))


def _by_task_type(episodes: list[Episode], config: Config, *, as_json: bool) -> str:
    kinds = sorted({episode.task_type for episode in episodes} - {""})
    k = config.eval.samples
    groups = {kind: [each for each in episodes if each.task_type == kind] for kind in kinds} | {"all": episodes}
    found = {kind: score_tasks(group) for kind, group in groups.items()}
    if as_json:
        return json.dumps({kind: asdict(scores) | {"samples": k} for kind, scores in found.items()})
    rates = (["success"] if k == 1 else [f"avg@{k}", f"pass@{k}"]) * any(each.success for each in found.values())
    header = ["task type", "tasks", *rates, "mean score", "errors and faults"]
    rows = [
        [
            kind,
            each.tasks,
            *(f"{rate:.1%}" if rate else "" for rate in (each.success, each.pass_at_k)[: len(rates)]),
            f"{each.score.value if each.success else each.score:.3f}",
            each.faults,
        ]
        for kind, each in found.items()
    ]
    return (
        f"{table(header, rows)}\n\nEach task of {config.held_out_split} {'once' if k == 1 else f'{k} times'}, at "
        f"temperature {config.eval.temperature:g} with run.seed={config.run.seed}, and 95% intervals over tasks. "
        "An episode with an error or a fault counts as a failure, with the lowest score."
    )
