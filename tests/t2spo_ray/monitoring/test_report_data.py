"""The numbers and the sample that the report's page gets."""

import json

import numpy as np
import pytest
from typer.testing import CliRunner

from t2spo_ray.cli.commands import app
from t2spo_ray.errors import ConfigError
from t2spo_ray.method.outcome import outcome_advantage
from t2spo_ray.monitoring import report
from t2spo_ray.monitoring.episode_table import COLUMNS, sample_episodes, table_rows
from t2spo_ray.monitoring.report.habits import kind_of
from t2spo_ray.monitoring.report.sampling import spread
from t2spo_ray.monitoring.report.terms import OWN
from t2spo_ray.runs.arms import arm_names
from t2spo_ray.runs.episode_file import read_steps
from t2spo_ray.runs.folder import RunFolder
from t2spo_ray.studies.compare import arms
from tests.reports import acting, configured, evaluate, page_data, record, walks

WON = acting(["on", "on"], "success", "abc")
OWN_ALGORITHM = """
import numpy as np
from t2spo_ray import Advantages, Algorithm

class Own(Algorithm):
    def advantages(self, batch):
        return Advantages([1.5, 1], terms={"style": [3, 3], "haste": [-2, -2]})
"""


def close(expected):
    """The page's numbers have six significant digits."""
    return pytest.approx(np.asarray(expected), rel=1e-5, abs=1e-5)


def steps_in(round):
    """A round's steps, with their terms by name and their sentence."""
    return [
        step
        | {"terms": {group["texts"][name]: value for name, value in step["terms"]}}
        | {"sentence": group["texts"][step["sentence"]]}
        for group in round["groups"]
        for episode in group["episodes"]
        for step in episode["steps"]
    ]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gigpo", "t2spo", "graph", "t2spo-graph", "t2spo-gae", "ppo", "t2spo-ppo"])
def test_an_algorithms_terms_add_up_to_its_advantages_and_follow_its_values(name, tmp_path):
    config = configured(name, "credit.gate_by=constant")
    trained = record(tmp_path, config, walks(7, groups=3))
    for (batch, advantages), round in zip(trained, page_data(tmp_path)[0]["rounds"][::-1], strict=True):
        steps = steps_in(round)
        assert [step["advantage"] for step in steps] == close(advantages.per_step)
        if not advantages.terms:
            continue
        assert sum(advantages.terms.values()) == pytest.approx(advantages.per_step)
        assert [sum(step["terms"].values()) for step in steps] == close(advantages.per_step)
        if not name.endswith("ppo"):
            outcome = outcome_advantage(batch.episodes, config.algorithm)
            assert [step["terms"].get("the outcome", 0) for step in steps] == close(outcome)
        if advantages.gae is not None:
            own = np.array([step["terms"].get(OWN, 0) for step in steps])
            assert own.any() and (own * (advantages.action_values - advantages.state_values) >= 0).all()
    assert max(len(step["terms"]) for step in steps) > 1


def test_a_users_terms_are_shown_with_what_they_leave_out_and_the_file_is_not_run(tmp_path):
    (file := tmp_path / "own.py").write_text(OWN_ALGORITHM)
    record(tmp_path / "run", configured(f"{file}:Own"), [[[WON]]])
    file.write_text("raise SystemExit")
    step, _ = steps_in(page_data(tmp_path / "run")[0]["rounds"][0])
    assert step["terms"] == {"style": 3, "haste": -2, "other terms": 0.5}
    assert step["sentence"] == "Advantage +1.5: reinforced most by style (+3), despite haste (\u22122)."
    rows = table_rows(sample_episodes(read_steps(tmp_path / "run/episodes/train-000001.parquet"), 1))
    assert rows[0][COLUMNS.index("why")] == step["sentence"]


def habits(location, **options):
    found = dict(page_data(location, **options)[0]["habits"])[""]
    return [(each["kind"], each["taken"], each["observation"]) for each in found], found


def test_a_mistake_is_listed_with_its_cost_where_it_is_one_and_over_the_whole_run(tmp_path):
    """`jump` loses at the pit and wins at the gap; `on` does the opposite."""
    groups = [
        [acting([action], "success" if action == right else "failure", [place, "end"]) for action in ("on", "jump")]
        for place, right in [("pit", "on"), ("gap", "jump")]
    ]
    record(tmp_path, configured("grpo"), [[groups[0]] * 6 + [groups[1]] * 5] * 2)
    kinds, (first, _) = habits(tmp_path)
    assert kinds == [("jump", True, "pit"), ("on", True, "gap")]
    assert [first[key] for key in ("tries", "cost", "score", "baseline")] == [12, 6, 0, 0.5]
    _, (sampled, _) = habits(tmp_path, rounds=[2])
    assert sampled["tries"] == 12 and {each["round"] for each in sampled["examples"]} == {2}


def test_malformed_replies_are_one_habit_and_luck_is_none(tmp_path):
    garbage = [[WON, acting([f"{word}?"], "failure", "ae", malformed=[0])] for word in "abcdefghijkl"]
    record(tmp_path / "garbage", configured("grpo"), [garbage])
    assert ("(a malformed reply)", True, None) in habits(tmp_path / "garbage")[0]
    rng = np.random.default_rng(0)

    def lucky():
        return acting(rng.choice([*"uvwxyz"], 2).tolist(), "success" if rng.random() < 0.2 else "failure", "abc")

    record(tmp_path / "luck", configured("grpo"), [[[lucky() for _ in range(4)] for _ in range(80)]])
    assert habits(tmp_path / "luck")[0] == []


@pytest.mark.parametrize(
    ("action", "kind"),
    [("go to shelf 12", "go to shelf #"), ("click[b07x]", "click[#]"), ("add(a=1); sub()", "add(…)"), ("3", "3")],
)
def test_actions_are_counted_by_kind(action, kind):
    assert kind_of({"action": action, "malformed": False, "admissible": True}) == kind


def test_the_first_and_the_last_evaluation_come_before_the_others(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "TEXT_BUDGET", 23_000)  # room for about 25 held-out groups
    record(tmp_path, configured("grpo"), [[[WON]]])
    for round in range(5):
        evaluate(tmp_path, round, [[WON]] * 10)
    rounds = page_data(tmp_path)[0]["rounds"]
    sizes = {each["number"]: len(each["groups"]) for each in rounds if each["phase"] == "eval"}
    assert (sizes[0], sizes[4], sizes[3]) == (10, 10, 0)
    assert [len(each["groups"]) for each in rounds if each["phase"] == "train"] == [1]


def test_huge_endings_and_replies_keep_to_the_budget(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "TEXT_BUDGET", 100_000)
    huge = [acting([f"{at}" * 100_000], "failure", ["a", f"{at}" * 1_000_000]) for at in range(4)]
    for name in "ab":
        record(tmp_path / name, configured("grpo"), [[huge]] * 3)
    runs = page_data(tmp_path / "a", tmp_path / "b")
    assert len(json.dumps([run["rounds"] for run in runs])) < 110_000
    (group,) = runs[0]["rounds"][0]["groups"]
    assert group["shortened"] and "characters left out" in group["texts"][group["episodes"][0]["end"]]
    (group,) = page_data(tmp_path / "a", rounds=[2])[0]["rounds"][1]["groups"]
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
