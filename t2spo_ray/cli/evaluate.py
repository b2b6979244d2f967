"""`t2spo eval`."""

import json
import shlex
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import urlsplit

from t2spo_ray.config import TINY, Config
from t2spo_ray.config.loading import load_config, override
from t2spo_ray.errors import ConfigError
from t2spo_ray.monitoring.best import asked_round, describe_best
from t2spo_ray.monitoring.metrics import ties, warnings
from t2spo_ray.runs.folder import MANIFEST, RunFolder, unique_name
from t2spo_ray.runs.schedule import evaluation_round, task_stream
from t2spo_ray.text import loggable, redacted
from t2spo_ray.types import Episode


def evaluate(
    policy: str,
    recipe: str | None,
    overrides: Sequence[str],
    *,
    round: int | None,
    best: bool,
    url: str | None,
    limit: int | None,
    as_json: bool,
) -> None:
    """Print a policy's scores by task type. `policy` is a run, a checkpoint, a model, or a model's name at `url`."""
    run, named = (None, None) if url else _run_of(policy)
    if not (run or recipe):
        raise ConfigError(f"{policy} is not from a run folder, so name a recipe to play it in, such as alfworld-1.5b")
    if (best or round is not None) and (not run or named is not None):
        raise ConfigError("--round and --best choose among the checkpoints of a run folder; name that folder")
    if url and (urlsplit(url).scheme not in ("http", "https") or "@" in url or "?" in url):
        raise ConfigError("give --url as http://HOST:PORT/v1 or https://HOST/v1, and any key in OPENAI_API_KEY")
    if policy == TINY and not (run or url):
        raise ConfigError("`tiny` is made by a warm start; name that run's folder")
    fresh = f"runs/eval-{unique_name()}"
    split = [each for each in overrides if each.startswith("eval.split=")]
    settings = [f"run.dir={fresh}", *(each for each in overrides if each not in split), "run.resume=false"]
    if run:
        base = load_config(recipe, settings) if recipe else override(run.required_config(), settings)
    else:
        base = load_config(recipe, [*settings, f"model.name={policy}"])
    config = override(base, [*split, "eval.every=0", "eval.patience=null"])  # which allows the training split
    folder = RunFolder(str(config.run.dir))
    folder.require_unused()

    import envs
    from actors.driver import evaluate as driver

    env_spec = envs.load(config.env)
    tasks = driver.tasks_to_play(env_spec, config, base, run.required_config() if run else None)
    tasks = task_stream(tasks, config.run.seed, 0, min(limit, len(tasks))) if limit else tasks
    notes = []
    if url:
        episodes = driver.play_remotely(url, env_spec, config, evaluation_round(tasks, 0, config))
        notes += ["The replies were free text: the chat API has no rollout.constrained."] * config.rollout.constrained
    elif run:
        from learner.export import chosen_round, export

        round = chosen_round(run, asked_round(run, round, best=best) if named is None else named)
        with TemporaryDirectory() as model:
            export(run, round, Path(model), merge=True)
            episodes = driver.play_locally(Path(model), env_spec, config, evaluation_round(tasks, round, config))
        if best and config.held_out_split == run.required_config().held_out_split:
            notes.append(f"In the run, {describe_best(run, round)}")
    else:
        from t2spo_ray.modeling.hub import fetch_policy

        episodes = driver.play_locally(
            fetch_policy(config.model).folder, env_spec, config, evaluation_round(tasks, 0, config)
        )
    metrics = driver.keep(episodes, folder, config, {"policy": policy, "url": url and redacted(url)})
    notes += [f"warning: {each}" for each in warnings(metrics).values()]
    notes.append(f"The episodes are kept. To read them: t2spo report {shlex.quote(str(folder))}")
    print(_scores(episodes, config, as_json=as_json))
    print(loggable("\n".join(notes)), file=sys.stderr if as_json else sys.stdout)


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


def _scores(episodes: list[Episode], config: Config, *, as_json: bool) -> str:
    from t2spo_ray.studies.scores import score_tasks
    from t2spo_ray.studies.tables import table

    kinds = sorted({episode.task_type for episode in episodes} - {""})
    k = config.eval.samples
    groups = {kind: [each for each in episodes if each.task_type == kind] for kind in kinds} | {"all": episodes}
    found = {kind: score_tasks(group) for kind, group in groups.items()}
    tied = {kind: [*ties(group, config.algorithm).values()] * (k > 1) for kind, group in groups.items()}
    shares = {kind: sum(each) / len(each) if each else None for kind, each in tied.items()}
    if as_json:
        return json.dumps({kind: asdict(found[kind]) | {"samples": k, "tied_groups": shares[kind]} for kind in groups})
    rates = (["success"] if k == 1 else [f"avg@{k}", f"pass@{k}"]) * any(each.success for each in found.values())
    header = ["task type", "tasks", *rates, "mean score", "tied groups", "errors and faults"]
    rows = [
        [
            kind,
            each.tasks,
            *(f"{rate:.1%}" if rate else "" for rate in (each.success, each.pass_at_k)[: len(rates)]),
            f"{each.score:.3f}",
            "" if shares[kind] is None else f"{shares[kind]:.0%}",
            each.faults,
        ]
        for kind, each in found.items()
    ]
    as_in_training = f"eval.samples={config.rollout.group_size} eval.temperature={config.rollout.temperature:g}"
    return (
        f"{table(header, rows)}\n\nEach task of {config.held_out_split} {'once' if k == 1 else f'{k} times'}, at "
        f"temperature {config.eval.temperature:g} with run.seed={config.run.seed}, and 95% intervals over tasks. "
        "An episode with an error or a fault counts as a failure, with the lowest score."
    ) + f"\nTo see how many groups would tie in training, add {as_in_training}" * (k == 1)
