"""Whole runs on WebShop and on a user's own environment."""

import json

from t2spo_ray.runs.episode_file import read_episodes
from tests.commands import ONE_THREAD, ROOT, metrics, t2spo
from tests.own_code import BRIEF, game
from tests.shops import sample


def test_the_example_trains(hallway):
    lines = metrics(hallway)
    assert lines[-1]["eval/success"] > lines[0]["eval/success"] + 0.2
    assert all((line["credit/mean_abs"] > 0) == (line["train/success"] < 1) for line in lines[2:])
    assert (hallway / "env.py").read_bytes().endswith((ROOT / "examples/hallway.py").read_bytes())


def test_webshop_trains_on_the_real_catalogue_and_remembers_only_full_scores(tmp_path):
    options = ["run.rounds=2", "eval.every=0", "rollout.workers=1", "warmstart.steps=150", "warmstart.mistakes=0"]
    options += ["warmstart.episodes=200", "estimator.min_support=4", f"env.data={sample()}"]
    options += ["algorithm.name=t2spo", "estimator.features=words", "credit.gate_by=constant"]
    result = t2spo("train", "webshop-laptop", *options, *ONE_THREAD, f"run.dir={tmp_path}")
    assert result.returncode == 0, result.stderr
    first, second = metrics(tmp_path)[-2:]
    episodes, _ = read_episodes(tmp_path / "episodes/train-000001.parquet")
    assert {episode.ending for episode in episodes if 0 < episode.score < 1} == {"failure"}
    assert first["estimator/history_rows"] == sum(len(episode.steps) for episode in episodes if episode.score == 1)
    assert first["train/score"] > first["train/success"] > 0
    assert second["credit/mean_abs"] > 0
    assert json.loads((tmp_path / "manifest.json").read_text())["env"]["products"] == 1000


def test_on_ray_groups_that_tie_are_replaced_while_rollout_runs_ahead(policy, tmp_path):
    half_tie = "return Observation('', reward=-1 if self.task[-1] in '01' else sum(map(ord, action)), done=True)"
    settings = [*BRIEF, *game(tmp_path, half_tie), f"model.name={policy}", f"run.dir={tmp_path}/run", *ONE_THREAD]
    ahead = ["run={ray: true, rounds: 2}", "rollout={temperature: 5, group_size: 4, refills: 20, staleness: 1}"]
    result = t2spo("train", "agent", *settings, *ahead, "eval.every=2")
    assert result.returncode == 0 and result.stdout.count("an episode of test0") == 2, result.stderr
    for line in metrics(tmp_path / "run")[1:]:
        episodes, _ = read_episodes(tmp_path / f"run/episodes/train-00000{line['round']}.parquet")
        assert len(episodes) == 16 and all(each.score >= 0 for each in episodes) and line["train/refilled_groups"] > 0
