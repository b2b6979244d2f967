"""The commands. Each reads its config first and imports the rest after, so that a typing error costs no wait."""

import os
import re
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from t2spo_ray.config import MAX_WORKERS, CatalogueName, Config, names_a_file, names_a_function
from t2spo_ray.config.loading import bundled, load_config
from t2spo_ray.errors import ConfigError, T2spoError
from t2spo_ray.method.registry import load_algorithm
from t2spo_ray.packages import import_ours
from t2spo_ray.text import loggable

app = typer.Typer(
    help="Train LLM agents with step-level credit.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Arguments = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[CONFIG] [KEY=VALUE]...",
        help="A bundled recipe or a YAML file (default: quickstart), then overrides such as run.rounds=10.",
        show_default=False,
    ),
]
Run = Annotated[str, typer.Argument(help="A run folder: a path or an S3 URL.")]
Runs = Annotated[list[str], typer.Argument(metavar="RUN...", help="Run folders.")]
Round = Annotated[int | None, typer.Option(min=0, help="A checkpoint's round; 0 is the start. Default: the last.")]
Best = Annotated[bool, typer.Option("--best", help="Take the checkpoint with the best held-out result.")]

study = typer.Typer(help="Screen algorithms, or compare regressors.", no_args_is_help=True, rich_markup_mode=None)
app.add_typer(study, name="study")


@app.command()
def train(arguments: Arguments = None) -> None:
    """Train a policy, after a warm start if the config has one."""
    config = _config(arguments or [])
    refuse_unknown_names(config)
    from actors.driver import launch

    launch.train(config)


@app.command()
def warmstart(arguments: Arguments = None) -> None:
    """Only warm-start a policy on scripted demonstrations, to train from later."""
    config = _config(arguments or [])
    refuse_unknown_names(config)
    from actors.driver import launch

    launch.warmstart(config)


@app.command()
def sweep(
    recipe: Annotated[str, typer.Argument(metavar="CONFIG", help="A bundled recipe or a YAML file.")],
    overrides: Annotated[
        list[str],
        typer.Argument(metavar="KEY=VALUE[,VALUE]...", help="Such as algorithm.name=grpo,t2spo-gae run.seed=0,1,2."),
    ],
    jobs: Annotated[int, typer.Option(min=1, help="Runs at a time.")] = 1,
    address: Annotated[str | None, typer.Option(help="A Ray dashboard's URL, to submit the runs as jobs.")] = None,
) -> None:
    """Train every combination of the values, and compare the runs. The same command goes on after an interruption."""
    from t2spo_ray.cli.sweep import sweep

    typer.echo(sweep(recipe, overrides, jobs, address))


@app.command()
def scale(
    run: Run,
    workers: Annotated[int, typer.Argument(min=1, max=MAX_WORKERS, help="With rollout.max_workers, the new maximum.")],
) -> None:
    """Change the number of rollout workers in a running job."""
    from t2spo_ray.runs.folder import RunFolder

    RunFolder(run).ask_for_workers(workers)
    typer.echo(f"asked for {workers} rollout workers. The job's log shows them come and go")


@app.command()
def data(
    name: Annotated[Literal["alfworld", "webshop"], typer.Argument(help="The environment.")],
    source: Annotated[
        Path | None, typer.Option("--from", help="A folder or archive to take in place of a download.")
    ] = None,
    to: Annotated[Path | None, typer.Option(help="The folder to make. Default: where runs look by themselves.")] = None,
    catalogue: Annotated[CatalogueName | None, typer.Option(help="WebShop's 1,000 products, or all.")] = None,
    mirror: Annotated[str | None, typer.Option(help="A URL under which the official files lie, by name.")] = None,
) -> None:
    """Download an environment's official files, check them, and prepare them."""
    if source and mirror:
        raise ConfigError("--from takes files from disk and --mirror downloads them. Give only one")
    if catalogue and name != "webshop":
        raise ConfigError("--catalogue is for webshop")
    from t2spo_ray.cli import data

    source, to = (path and path.expanduser().absolute() for path in (source, to))
    typer.echo(data.webshop(source, to, mirror, catalogue) if name == "webshop" else data.alfworld(source, to, mirror))


@app.command()
def play(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[ENV | CONFIG] [KEY=VALUE]...",
            help="alfworld, webshop, NAME:ID, a .py file or a recipe (default: quickstart), then overrides.",
            show_default=False,
        ),
    ] = None,
    task: Annotated[str | None, typer.Option(help="A task's id. Default: the first of env.split.")] = None,
    prompts: Annotated[
        bool, typer.Option("--prompts", help="Show the policy's prompts, not the observations.")
    ] = False,
) -> None:
    """Step through an episode by hand."""
    first, *overrides = arguments or [""]
    named = first in ("alfworld", "webshop") or ((names_a_file(first) or ":" in first) and "=" not in first)
    config = load_config(None, [f"env.name={first}", *overrides]) if named else _config(arguments or [])
    from t2spo_ray.cli.play import play

    play(config, task, prompts=prompts)


@app.command()
def configs() -> None:
    """List the bundled recipes."""
    for name, path in bundled().items():
        typer.echo(f"{name:23}{path.read_text(encoding='utf-8').splitlines()[0].removeprefix('# ')}")


@app.command()
def doctor(arguments: Arguments = None) -> None:
    """Check data, models, GPUs, versions and the cluster, and estimate memory, without training."""
    config = _config(arguments or [])
    from actors.driver.doctor import run_checks

    if faults := run_checks(config, lambda line: typer.echo(loggable(line))):
        raise ConfigError(f"this run cannot start. Mend: {', '.join(faults)}")


@app.command()
def report(
    runs: Runs,
    out: Annotated[Path | None, typer.Option(help="Default: report.html in the first run folder.")] = None,
    rounds: Annotated[
        list[int] | None,
        typer.Option("--round", min=0, help="Show all of this round's episodes, in place of a sample. Repeatable."),
    ] = None,
) -> None:
    """Write a page of learning curves and episodes with their credit, which needs no network."""
    from t2spo_ray.monitoring.report import write_report

    typer.echo(write_report(runs, out, rounds or ()))


@app.command()
def dashboard(arguments: Arguments = None) -> None:
    """Save a workspace with a section for each kind of metric, in the config's wandb project."""
    config = _config(arguments or [])
    from t2spo_ray.monitoring.dashboard import save_workspace

    typer.echo(save_workspace(config.wandb))


@app.command()
def export(
    run: Run,
    out: Annotated[Path | None, typer.Argument(help="A new folder. Default: RUN's name and the round.")] = None,
    round: Round = None,
    merge: Annotated[bool, typer.Option("--merge", help="Merge LoRA adapters into their base model.")] = False,
    best: Best = False,
) -> None:
    """Write a run's policy as a Hugging Face folder."""
    from t2spo_ray.cli.export import export

    typer.echo(export(run, out, round, merge=merge, best=best))


@app.command("eval")
def evaluate(
    policy: Annotated[
        str, typer.Argument(help="A run folder, a checkpoint in one, a Hugging Face model, or a model's name at --url.")
    ],
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="[CONFIG] [KEY=VALUE]...", help="Default: the run's own. Such as eval.split=test."),
    ] = None,
    round: Round = None,
    best: Best = False,
    url: Annotated[
        str | None,
        typer.Option(help="A server of OpenAI's chat API, such as http://HOST:8000/v1. Key: OPENAI_API_KEY."),
    ] = None,
    tasks: Annotated[int | None, typer.Option(min=1, help="Play a seeded sample of this many tasks.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
) -> None:
    """Score a policy on a split, by task type, and keep its episodes in run.dir or a new folder."""
    recipes, overrides = _apart(arguments or [])
    if len(recipes) > 1:
        raise ConfigError(f"{recipes[1]!r} is not of the form key=value, such as eval.split=test")
    from t2spo_ray.cli.evaluate import evaluate

    evaluate(
        policy, next(iter(recipes), None), overrides, round=round, best=best, url=url, limit=tasks, as_json=as_json
    )


@app.command()
def demos(
    run: Annotated[str, typer.Argument(help="The folder of a run, or of an evaluation on the training split.")],
    out: Annotated[Path, typer.Argument(help="A new .jsonl file.")],
    per_task: Annotated[int, typer.Option(min=1, help="The most episodes of one task.")] = 1,
    min_score: Annotated[
        float | None, typer.Option(help="The lowest score to take. Default: successes, if the task states any.")
    ] = None,
) -> None:
    """Write each task's best episodes as conversations for warmstart.data."""
    from t2spo_ray.cli.demos import demos

    typer.echo(demos(run, out.expanduser(), per_task, min_score))


@app.command()
def compare(
    runs: Runs,
    level: Annotated[float | None, typer.Option(help="The success or score to reach. Default: GRPO's last.")] = None,
    plot: Annotated[Path, typer.Option(help="An .svg, .png or .pdf file to write.")] = Path("compare.svg"),
) -> None:
    """Set runs side by side. Those that differ only in their seed are one arm."""
    from t2spo_ray.cli import studies

    typer.echo(studies.compare(runs, level, plot))


@study.command()
def estimator(
    arguments: Annotated[
        list[str],
        typer.Argument(metavar="SOURCE... [KEY=VALUE]...", help="Run folders, or .parquet or .jsonl[.xz] episodes."),
    ],
    sizes: Annotated[str, typer.Option(help="Rows of support, with commas between.")] = "256,1024,4096",
    seeds: Annotated[int, typer.Option(min=1, help="Splits by task.")] = 3,
) -> None:
    """TabPFN against kNN, ridge, trees and a constant, at predicting an algorithm's labels."""
    sources, overrides = _apart(arguments)
    rows = sorted({int(size) if size.strip().isdecimal() else 0 for size in sizes.split(",")})
    if not sources or rows[0] < 2:
        raise ConfigError("give a source of episodes, and --sizes as numbers above 1, such as 256,1024")
    from t2spo_ray.cli import studies

    typer.echo(studies.estimator(sources, overrides, rows, seeds))


@study.command()
def rules(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[ALGORITHM]... [KEY=VALUE]...",
            help="Built-in names or FILE.py:NAME (default: grpo gigpo t2spo-graph t2spo-gae), then overrides for all. "
            "Give one its own in quotes: 'graph learner.lr=0.4'.",
            show_default=False,
        ),
    ] = None,
    seeds: Annotated[int, typer.Option(min=1, max=1000, help="Runs of each algorithm, from run.seed on.")] = 5,
    suite: Annotated[
        str, typer.Option(help="Other people's games in place of ALFWorld: tuning, held-out or names, with commas.")
    ] = "",
    groups: Annotated[str, typer.Option(help="Group sizes, with commas between. Default: 4.")] = "",
    jobs: Annotated[int, typer.Option(min=1, help="Runs at a time.")] = 1,
    plot: Annotated[Path, typer.Option(help="An .svg, .png or .pdf file to write.")] = Path("rules.svg"),
) -> None:
    """Screen algorithms with small players, in seconds a run."""
    overrides = [each for each in arguments or [] if re.match(r"[\w.]+\s*=", each)]
    arms = [each for each in arguments or [] if each not in overrides] or ["grpo", "gigpo", "t2spo-graph", "t2spo-gae"]
    sizes = [int(size) if size.strip().isdecimal() else 0 for size in groups.split(",") if groups]
    if not all(sizes):
        raise ConfigError("give --groups as numbers above 0, such as 4,8")
    if suite and sizes:
        raise ConfigError("--suite runs one group size. Give it as rollout.group_size=8, in place of --groups")
    from t2spo_ray.cli.rules import Suite, rules, trainer
    from t2spo_ray.studies.suite import chosen_environments

    if not suite:
        typer.echo(rules(arms, overrides, seeds, sizes, jobs, plot))
        return
    with trainer(jobs) as train:
        for text in Suite({arm: arm for arm in arms}, chosen_environments(suite), overrides, seeds).tables(train):
            typer.echo(f"{text}\n")


def main() -> None:
    """Run the command line. A `T2spoError` is printed without a traceback."""
    import_ours()
    try:
        app(prog_name="t2spo")
    except T2spoError as error:
        sys.exit(loggable(f"error: {error}"))


def _config(arguments: list[str]) -> Config:
    has_recipe = arguments and ("=" not in arguments[0] or Path(arguments[0]).is_file())
    return load_config(arguments[0], arguments[1:]) if has_recipe else load_config(overrides=arguments)


def refuse_unknown_names(config: Config) -> None:
    """Refuse a mistyped algorithm or environment before torch is imported. It runs none of the user's files."""
    from envs.registry import find

    if not names_a_function(config.algorithm.name):
        load_algorithm(config.algorithm)
    for env in config.env.members().values():
        if not env.is_users:
            find(env.name.partition(":")[0])


def _apart(arguments: list[str]) -> tuple[list[str], list[str]]:
    """The arguments, split into names and overrides."""
    names = [each for each in arguments if "=" not in each or each.startswith("s3://") or os.path.exists(each)]  # noqa: PTH110
    return names, [each for each in arguments if each not in names]
