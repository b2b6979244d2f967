"""The numbers and the sample that the report's page gets."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

from actors.rollout.moves import Move
from t2spo_ray.cli.commands import app
from t2spo_ray.errors import ConfigError
from t2spo_ray.method.outcome import outcome_advantage
from t2spo_ray.monitoring import report
from t2spo_ray.monitoring.report.sampling import spread
from t2spo_ray.monitoring.report.turns import calls_in
from t2spo_ray.runs.arms import arm_names
from t2spo_ray.runs.folder import RunFolder
from t2spo_ray.studies.compare import arms
from t2spo_ray.types import ToolCall
from tests.helpers import T2SPO_GIGPO
from tests.reports import acting, configured, page_data, record, walks


def close(expected):
    """The page's numbers have six significant digits."""
    return pytest.approx(np.asarray(expected), rel=1e-5, abs=1e-5)


def column(round, name):
    return np.array([value for group in round["groups"] for value in group["steps"][name]])


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "grpo",
        "rloo",
        "gigpo",
        "t2spo",
        "graph",
        "t2spo-graph",
        "t2spo-gae",
        pytest.param(T2SPO_GIGPO, id="t2spo-gigpo"),
    ],
)
def test_the_parts_add_up_to_the_advantage_that_was_trained_with(name, tmp_path):
    config, played = configured(name, "credit.gate_by=constant"), walks(3)
    played[-1][0][0] = acting(["on", "on"], "success", "abc", malformed=[1])
    batch, trained = record(tmp_path, config, played)[-1]
    last = page_data(tmp_path)[0]["rounds"][0]
    outcome = trained.per_step if name == "rloo" else outcome_advantage(batch.episodes, config.algorithm)
    assert column(last, "advantage") == close(trained.per_step)
    assert column(last, "outcomePart") == close(outcome)
    assert column(last, "stepPart") == close(trained.per_step - outcome)
    assert column(last, "stepPart").any() == (name not in ("grpo", "rloo"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["graph", "t2spo-graph", "t2spo-gae", "ppo"])
def test_the_values_are_those_of_training(name, tmp_path):
    trained = record(tmp_path, configured(name), walks(8, groups=2))
    for (_, advantages), round in zip(trained, page_data(tmp_path)[0]["rounds"][::-1], strict=True):
        if advantages.state_values is None:
            assert "before" not in round["groups"][0]["steps"]
            continue
        assert column(round, "before") == close(advantages.state_values)
        assert column(round, "after") == close(advantages.action_values)
    assert (advantages.action_values != advantages.state_values).any()


def test_settings_that_a_resume_changed_are_taken_as_they_were(tmp_path):
    record(tmp_path, configured("graph", "algorithm.feedback=success"), walks(2))
    before = page_data(tmp_path)[0]["rounds"]
    changed, run = configured("graph", "algorithm.feedback=score"), RunFolder(tmp_path)
    run.describe(changed, {"resumes": [{"round": 2, "changes": {"algorithm.feedback": ("success", "score")}}]})
    assert page_data(tmp_path)[0]["rounds"] == before
    assert before[0]["feedback"] == "success"


@pytest.mark.parametrize("name", ["grpo", "t2spo", "gigpo"])
def test_format_1_gets_advantages_only_where_its_release_had_todays_formula(name, tmp_path):
    played = walks(2, groups=2)
    played[-1][1][0] = acting(["on"], "success", "ab", malformed=[0])
    _, trained = record(tmp_path, configured(name, "algorithm.feedback=success"), played)[-1]
    file = tmp_path / "episodes/train-000002.parquet"
    steps = pq.read_table(file)
    steps = steps.select(steps.column_names[: steps.column_names.index("goal")])
    pq.write_table(steps.replace_schema_metadata({"t2spo.episodes.format": "1"}), file)
    plain, malformed = page_data(tmp_path)[0]["rounds"][0]["groups"]
    assert (plain["advantages"], malformed["advantages"]) == ("recomputed", "not_stored")
    assert plain["steps"]["advantage"] == close(trained.per_step[: len(plain["steps"]["advantage"])])
    assert "advantage" not in malformed["steps"]


def test_a_users_algorithm_is_not_run(tmp_path):
    (file := tmp_path / "own.py").write_text("def advantage(episodes, credit, config): return credit + 7")
    ((_, trained),) = record(tmp_path / "run", configured(f"{file}:advantage"), walks(1))
    file.write_text("raise SystemExit")
    (round,) = page_data(tmp_path / "run")[0]["rounds"]
    assert column(round, "outcomePart") + column(round, "stepPart") == close(trained.per_step)


def test_huge_endings_and_replies_keep_to_the_budget(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "TEXT_BUDGET", 100_000)
    huge = [acting([f"{at}" * 100_000], "failure", ["a", f"{at}" * 1_000_000]) for at in range(4)]
    for name in "ab":
        record(tmp_path / name, configured("grpo"), [[huge]] * 3)
    runs = page_data(tmp_path / "a", tmp_path / "b")
    assert len(json.dumps([run["rounds"] for run in runs])) < 110_000
    (group,) = runs[0]["rounds"][0]["groups"]
    assert group["shortened"] and "characters left out" in group["texts"][group["episodes"][0]["end"]]
    (group,) = page_data(tmp_path / "a", rounds=[2])[0]["rounds"][0]["groups"]
    assert group["texts"][group["episodes"][0]["end"]] == huge[0].final_observation


def test_any_start_of_the_sampling_order_covers_the_run():
    assert [spread(range(1, count + 1)) for count in (0, 1, 2, 5)] == [[], [1], [2, 1], [5, 1, 3, 4, 2]]
    assert sorted(order := spread(range(1, 151))) == [*range(1, 151)]
    assert np.diff(sorted(order[:17])).max() <= 10


def test_a_round_that_was_not_played_is_refused(tmp_path):
    record(tmp_path, configured("grpo"), walks(2))
    result = CliRunner().invoke(app, ["report", str(tmp_path), "--round", "2", "--round", "3"])
    assert isinstance(result.exception, ConfigError) and "of round 3" in str(result.exception)


def test_arms_are_those_of_the_comparison(tmp_path):
    settings = [("grpo",), ("grpo", "run.seed=1", "rollout.threads=3"), ("grpo", "learner.lr=0.5"), ("graph",)]
    runs = [RunFolder(tmp_path / str(at)) for at in range(len(settings))]
    for run, each in zip(runs, settings, strict=True):
        run.describe(configured(*each), {})
        for round in (0, 1):
            run.append_metrics({"round": round, "train/episodes": round, "eval/success": 0.5})
    assert arm_names(runs) == ["grpo learner.lr=2e-05"] * 2 + ["grpo learner.lr=0.5", "graph"]
    assert [arm.name for arm in arms(runs)] == arm_names(runs)[1:]


def test_tool_calls_are_told_apart_whatever_their_arguments_hold():
    calls = [ToolCall("run-sql", {"query": "a); b('\"", "rows": [1, {"x": None}]}), ToolCall("stop")]
    assert calls_in(Move.calling(*calls).action, "<tool_call>…") == [*map(str, calls)]
    assert calls_in("f(x)", "<think>so</think>f(x)") == []
