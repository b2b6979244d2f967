"""`t2spo study rules`."""

import re

import pytest
from typer.testing import CliRunner

from t2spo_ray.cli.commands import app
from t2spo_ray.cli.rules import Suite, arm_config, run_arm, trainer
from t2spo_ray.errors import ConfigError

SMALL = [
    "env.generator={receptacles: 6, objects: 4, eval_games: 30}",
    "env.max_steps=16",
    "run.rounds=20",
    "eval.every=20",
]
BACKWARDS = """
from t2spo_ray import Advantages
from t2spo_ray.method.graph import Graph

class Backwards(Graph):
    def advantages(self, batch):
        return Advantages(-super().advantages(batch).per_step)
"""


def study(*arguments):
    return CliRunner().invoke(app, ["study", "rules", *SMALL, *map(str, arguments)], catch_exceptions=False).stdout


@pytest.mark.slow
def test_it_tells_a_good_rule_from_a_users_bad_one_at_each_group_size(tmp_path):
    (file := tmp_path / "my rule.py").write_text(BACKWARDS)
    out = study(
        "graph", f"{file}:Backwards", "graph learner.lr=1e-9", "--seeds=2", "--groups=4,6", "--plot", tmp_path / "a.svg"
    )
    rows = re.findall(r"\| 2 +\| (\d+) +\| ([\d.]+)% \[", out)
    assert [int(episodes) for episodes, _ in rows] == [320] * 3 + [480] * 3
    for good, bad, untrained in ([float(final) for _, final in rows[at : at + 3]] for at in (0, 3)):
        assert good - 15 > untrained >= bad
    assert "graph, groups of 6" in (tmp_path / "a.svg").read_text()


@pytest.mark.slow
def test_a_seed_gives_one_curve_however_many_jobs_run():
    config = arm_config("gigpo", [*SMALL, "run.rounds=3", "eval.every=1"])
    with trainer(1) as one, trainer(2) as two:
        alone, together = (run_arm("", config, 2, train).success.tolist() for train in (one, two))
    assert alone == together
    assert alone[0] != alone[1]


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("ppo", "needs a critic"),
        ("--groups=a", "numbers"),
        ("env.name=webshop", "alfworld"),
        ("--suite=lake,chess", "no 'chess'"),
        ("--plot=/no/a.svg", "cannot write"),
    ],
)
def test_a_fault_shows_before_any_run(argument, message):
    with pytest.raises(ConfigError, match=message):
        study("grpo", "run.rounds=999999", argument)


@pytest.mark.slow
def test_the_suite_tells_a_good_rule_from_a_users_bad_one_with_each_player(tmp_path):
    (file := tmp_path / "mine.py").write_text(BACKWARDS)
    arguments = ["t2spo-gae", f"{file}:Backwards", "--suite=goto", "--seeds=2", "--jobs=1"]
    out = CliRunner().invoke(app, ["study", "rules", *arguments, "run.rounds=20", "learner.lr=0.04"]).stdout
    areas = [*map(int, re.findall(r"^\| [^|]+\| (\d+)!? +\|$", out, re.M))]
    assert len(areas) == 4
    assert all(good > bad + 10 for good, bad in zip(areas[::2], areas[1::2], strict=True))


def test_a_suite_too_short_for_a_curve_is_refused():
    with pytest.raises(ConfigError, match="above 4"):
        next(Suite({"grpo": "grpo"}, ["lake"], ["run.rounds=4"], seeds=1).tables(None))


def test_learning_rates_are_chosen_on_another_seed_and_in_no_held_out_environment():
    seen = []

    def train(configs, player):
        """Stands for training in which the largest rate wins."""
        seen.extend(configs)
        return [{1: 0.0, 2: config.learner.lr} for config in configs]

    suite = Suite({"grpo": "grpo", "gigpo": "gigpo"}, ["lake", "blackjack"], [], seeds=2)
    assert "0.08 for grpo, 0.08 for gigpo" in next(suite.tables(train))
    assert {each.env.name for each in seen if each.run.seed > 1} == {"gym:FrozenLake-v1"}
    assert {each.learner.lr for each in seen if each.run.seed <= 1} == {0.08}


def test_an_arm_from_a_file_takes_overrides_and_its_name_may_have_spaces(tmp_path):
    for name in ("mine.py", "my rule.py"):
        (tmp_path / name).write_text(BACKWARDS)
    assert arm_config(f"{tmp_path}/mine.py:Backwards learner.lr=0.3", []).learner.lr == 0.3
    assert arm_config(arm := f"{tmp_path}/my rule.py:Backwards", []).algorithm.name == arm
