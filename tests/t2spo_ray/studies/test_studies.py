import json
from dataclasses import replace

import pytest

import envs
from actors.driver.preflight import seed_episodes
from envs.recorded import recorded, with_states
from t2spo_ray.cli import studies
from t2spo_ray.config.loading import load_config
from t2spo_ray.errors import ConfigError, DataError
from t2spo_ray.runs.folder import RunFolder
from t2spo_ray.studies.compare import arms, summary
from t2spo_ray.studies.estimator import split_by_task
from t2spo_ray.studies.intervals import over_seeds, proportion
from t2spo_ray.studies.tables import table
from tests.helpers import PAPER, episode, small, steps


def finished(folder, curve, *options):
    (run := RunFolder(folder)).describe(small(*options), {})
    for round, success in enumerate(curve):
        run.append_metrics({"round": round, "eval/success": success} | ({"train/episodes": 100} if round else {}))
    return run


def lines(file, games=24, **changes):
    walks = [
        [{"obs": f"You see {left} doors.", "action": "go"} for left in range(2 + at % 7, 0, -1)] for at in range(games)
    ]
    records = [{"game": f"game {at}", "success": True, "steps": walk} | changes for at, walk in enumerate(walks)]
    file.write_text("\ufeff" + "".join(json.dumps(record) + "\r\n\r\n" for record in records))
    return str(file)


def test_intervals_by_hand():
    assert f"{over_seeds([1, 2, 3]):.2f}" == "2.00 [-0.48, 4.48]"
    assert f"{over_seeds([1]):.0f}" == "1"
    assert f"{proportion(8, 10):.1%}" == "80.0% [49.0%, 94.3%]"


def test_text_cannot_leave_its_cell():
    assert table(["a"], [["x|y\n<b>[c](d)"]]).splitlines()[2] == r"| x\|y \<b>[c]\(d) |"


def test_a_comparison_by_hand(tmp_path):
    runs = [
        finished(tmp_path / "a", [0, 0.2, 0.4], "algorithm.name=grpo"),
        finished(tmp_path / "b", [0, 0.4, 0.8, 1], "algorithm.name=grpo", "run.seed=1", "rollout.workers=7"),
        finished(tmp_path / "c", [0, 0.8, 0.8], "algorithm.name=t2spo"),
        finished(tmp_path / "d", [0, 0.1, 0.1], "algorithm.name=t2spo", "credit.weight=9"),
    ]
    grpo, default, nine = found = arms(runs)
    assert [arm.name for arm in found] == ["grpo", "t2spo credit.weight=0.1", "t2spo credit.weight=9.0"]
    assert grpo.area == pytest.approx([0.2, 0.4])
    assert [arm.needed(0.6) for arm in (grpo, default, nine)] == [[pytest.approx(150)], [pytest.approx(75)], []]
    assert all(part in summary(found) for part in ("episodes to reach 60.0%", "150, by 1 of 2", "+40.0", "never"))
    studies.compare([*map(str, runs)], None, tmp_path / "plot.svg")
    assert "credit.weight=9.0" in (tmp_path / "plot.svg").read_text()
    with pytest.raises(ConfigError, match="one sample"):
        arms([runs[0], runs[0]])
    with pytest.raises(DataError, match="two evaluations"):
        arms([finished(tmp_path / "e", [0.5])])
    with pytest.raises(ConfigError, match="not a run folder"):
        arms([RunFolder(tmp_path / "nothing")])


def test_the_estimator_study_splits_by_task_and_names_its_checkpoint(tmp_path):
    support, queries = split_by_task([episode(1, group=at % 8) for at in range(32)], seed=0)
    assert (len(support), len(queries)) == (24, 8)
    assert not {each.assignment.task for each in support} & {each.assignment.task for each in queries}
    text = studies.estimator([source := lines(tmp_path / "walks.jsonl")], ["algorithm.name=t2spo"], [64], 2)
    error = {
        cells[1].strip(): float(cells[2].split()[0]) for line in text.splitlines()[2:12] if (cells := line.split("|"))
    }
    assert max(error["mini-pfn"], error["kNN, k = 8"], error["ridge"], error["extra trees"]) < 0.7 * error["constant"]
    assert "SHA-256 138ecef9" in text
    with pytest.raises(DataError, match="Lower --sizes"):
        studies.estimator([source], ["algorithm.name=t2spo"], [4096], 2)


def test_states_are_worded_anew_as_they_were_played(played):
    config = small()
    prompter = envs.load(config.env).prompter(think=False)
    again = [
        with_states(replace(each, final_observation=""), prompter, config.estimator.state_fields) for each in played
    ]
    assert [step.state for step in steps(again)] == [step.state for step in steps(played)]


def test_a_history_is_seeded_with_the_newest_training_successes_or_refused(tmp_path):
    def seeded(held_out=(), **changes):
        config = small(
            *PAPER, f"estimator.seed_episodes={lines(tmp_path / 'a.jsonl', **changes)}", "estimator.history_rows=8"
        )
        return seed_episodes(config, envs.load(config.env), held_out)

    assert [each.assignment.task for each in seeded()] == ["game 21", "game 22", "game 23"]
    with pytest.raises(ConfigError, match="game 22, which this run holds out"):
        seeded(["game 22"])
    for changes in ({"split": "valid_seen"}, {"success": False}):
        with pytest.raises(ConfigError, match="has 0 steps"):
            seeded(**changes)
    with pytest.raises(DataError, match="line 1 is not of the form"):
        seeded(success="false")
    with pytest.raises(DataError, match="no run folder"):
        next(recorded(str(tmp_path)))


def test_a_split_is_read_in_any_case(tmp_path):
    line = {"game": "a", "success": True, "steps": [{"obs": "A safe.", "action": "open"}]}
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps(line | {"split": each}) for each in ("TRAIN", "Test")))
    assert [each.assignment.held_out for each in recorded(f"{tmp_path}/a.jsonl")] == [True, False]


def test_a_task_that_is_set_aside_does_not_move_an_arms_final_success_to_an_earlier_round(tmp_path):
    runs = [RunFolder(tmp_path / str(seed)) for seed in range(2)]
    for seed, run in enumerate(runs):
        run.describe(load_config(overrides=[f"run.seed={seed}"]), {})
        for round, success in enumerate([0.25, 0.5, 0.875]):
            lost = 4 * (seed == 1 and round == 2)
            trained = {"train/episodes": 16 - lost, "train/set_aside": lost} if round else {}
            run.append_metrics({"round": round, "eval/success": success} | trained)
    (arm,) = arms(runs)
    assert (arm.episodes.tolist(), arm.success[:, -1].tolist()) == ([0, 16, 32], [0.875, 0.875])
