import re
import runpy
import shlex
import shutil
import sqlite3

import pytest
from typer.testing import CliRunner

from t2spo_ray.cli.commands import app
from t2spo_ray.config.loading import load_config
from tests.chats import play
from tests.commands import ROOT, command, metrics
from tests.helpers import SMALL

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-").lower() for each in headings]


def test_the_manuals_example_for_other_trainers_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (shown,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/method.md").read_text(), re.S)
    exec(shown, names := {})
    assert names["advantages"][0] > 0 > names["advantages"][1]


def test_the_worked_algorithm_is_the_example_that_the_tests_train():
    (shown,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.S)
    assert shown in (ROOT / "examples/step_cost.py").read_text()


@pytest.mark.slow
def test_the_manuals_agent_is_ten_lines_and_plays(tmp_path):
    (shown,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/own-agent.md").read_text(), re.S)
    (tmp_path / "agent.py").write_text(shown)
    episodes, _ = play(tmp_path / "agent.py", ["11", "12"], "rollout.concurrency=1", count=2)
    assert [episode.success for episode in episodes] == [True, False]
    assert len([line for line in shown.splitlines() if line]) <= 10


def commands(*pages):
    text = "".join(page.read_text() for page in pages)
    return [shlex.split(line, comments=True) for line in re.findall(r"^    t2spo (?!.*\[)(.*)", text, re.M)]


NEEDS_MORE = {"data", "dashboard", "scale", "webshop", "webshop-laptop", "laptop", "agent", "chat"}
NEEDS_MORE |= {
    "examples/notes.yaml",
    "runs/notes",
    "examples/sql/env.yaml",
    "examples/sql/agent.yaml",
    "examples/lake.yaml",
    "examples/colours.yaml",
    "alfworld-1.5b",
    "vision-4b",
}
"""Commands and recipes that need a download, an account or a running job."""
SHRUNK = [*SMALL, "run.ray=false", "run.rounds=2", "wandb.mode=disabled", "rollout.tasks=6"]


@pytest.mark.parametrize("arguments", [each for each in commands(*PAGES) if each[0] == "train"], ids=" ".join)
def test_every_training_command_is_a_valid_config(arguments, monkeypatch):
    monkeypatch.chdir(ROOT)
    assert load_config(arguments[1], arguments[2:]).run.rounds


@pytest.mark.slow
@pytest.mark.parametrize("way", commands(ROOT / "README.md"), ids=lambda way: way[1])
def test_each_way_in_trains(way, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    brief = ["run.rounds=1", "eval.every=0", "rollout.tasks=2", "rollout.group_size=2", "wandb.mode=disabled"]
    tiny = ["model={name: tiny, dtype: float32}", "warmstart={steps: 40, batch: 8, lr: 3e-3}", "rollout.max_errors=1"]
    command(*way, *brief, *tiny, "rollout.max_reply_tokens=80", f"run.dir={tmp_path}/run")
    (last,) = metrics(tmp_path / "run")[-1:]
    assert (last["train/episodes"], last["policy/version"]) == (4, 1)
    assert last["train/episode_steps"] > 1 or "agent" in way[1]  # whose tool has a schema that the tiny model never saw


def test_the_readme_shows_its_first_example_whole_and_its_data_are_what_the_script_makes(tmp_path):
    (shown,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)
    assert shown == (ROOT / "examples/sql/env.py").read_text() and len(shown.splitlines()) < 30
    runpy.run_path(shutil.copy(ROOT / "examples/sql/make_data.py", tmp_path), run_name="__main__")
    for name in ("train.csv", "valid.csv", "test.csv", "format.jsonl"):
        assert (tmp_path / name).read_text() == (ROOT / "examples/sql" / name).read_text()
    made, kept = ([*sqlite3.connect(each / "company.db").iterdump()] for each in (tmp_path, ROOT / "examples/sql"))
    assert made == kept


def test_the_first_page_shows_the_files_that_it_runs():
    page = (ROOT / "docs/tasks.md").read_text()
    assert re.findall(r"```python\n(.*?)```", page, re.S) == [(ROOT / "examples/notes_reward.py").read_text()]
    assert re.findall(r"```yaml\n(.*?)```", page, re.S)[0] in (ROOT / "examples/notes.yaml").read_text()


@pytest.mark.slow
def test_every_command_that_needs_no_download_runs(tmp_path, monkeypatch):
    """Each is made smaller by arguments after its own. The first run's page goes first, since others read that run."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")
    (tmp_path / "my_rule.py").write_text((ROOT / "examples/step_cost.py").read_text().replace("StepCost", "MyRule"))
    brief = ["warmstart.steps=2", "run.rounds=1"]
    smaller = {
        "rules": ["--seeds=1", "--jobs=1", "run.rounds=2", "eval.every=2", "env.generator.eval_games=4"],
        "estimator": ["--sizes=4", "--seeds=1", "estimator.features=words"],
        "sweep": [*SHRUNK, *brief, "run.seed=0"],
        "doctor": SHRUNK,
        "warmstart": [*SHRUNK, *brief],
    }
    first = commands(ROOT / "docs/running.md")
    workflow = commands(ROOT / "docs/workflow.md")  # which has a test of its own
    second = ["train", "quickstart", "run.dir=runs/second", "algorithm.name=grpo", "run.warmstart_from=runs/first"]
    listed = [*first, second, *(each for each in commands(*PAGES) if each not in [*first, *workflow])]
    for number, arguments in enumerate(dict.fromkeys(tuple(each) for each in listed if not NEEDS_MORE & {*each})):
        more = smaller.get(arguments[arguments[0] == "study"], [])
        if "--suite" in arguments:
            more = ["--seeds=1", "--jobs=1", "run.rounds=5", "rollout.tasks=1", "env.max_steps=4", "learner.lr=0.04"]
        if arguments[0] == "train":
            has_folder = any(each.startswith("run.dir=") for each in arguments)
            more = SHRUNK if has_folder else [*SHRUNK, *brief, f"run.dir=runs/{number}"]
            more = [*more, *(each for each in arguments if each.startswith("warmstart."))]
        result = CliRunner().invoke(app, [*arguments, *more], input="#1\n", catch_exceptions=False)
        assert result.exit_code == 0, (arguments, result.output)
    assert number > 14 and (tmp_path / "my-agent/model.safetensors").exists()


def test_the_manuals_environments_play():
    (shown,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/alfworld.md").read_text(), re.S)
    exec(shown, names := {})
    assert names["observation"].text.startswith("You arrive")
    guess, _ = re.findall(r"```python\n(.*?)```", (ROOT / "docs/own-environment.md").read_text(), re.S)
    exec(guess, names)
    (env := names["Guess"]()).reset("2")
    assert [env.step(each).success for each in "12"] == [False, True]
