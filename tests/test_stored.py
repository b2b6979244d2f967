"""What earlier releases stored still opens, with the programs that it was made with."""

import json
import runpy
import shutil
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from transformers import AutoModelForCausalLM

from t2spo_ray import make_algorithm
from t2spo_ray.config.loading import load_config
from t2spo_ray.runs.episode_file import read_episodes
from t2spo_ray.runs.folder import RunFolder
from tests.commands import ROOT, command, metrics
from tests.reports import data_in


@pytest.fixture
def unpack(tmp_path, monkeypatch):
    def unpack(release):
        monkeypatch.chdir(shutil.copytree(ROOT / "tests/stored" / release, tmp_path / "work"))
        shutil.unpack_archive("run.tar.xz")

    return unpack


@pytest.mark.slow
@pytest.mark.parametrize("release", ["fa69023", "16cc6ea", "ea8e45b"])
def test_a_run_is_read_exported_resumed_and_reported(unpack, release):
    unpack(release)
    before, settings = metrics("run"), RunFolder("run").config()
    last = before[-1]["round"]
    episodes, estimates = read_episodes(Path(f"run/episodes/train-{last:06d}.parquet"))
    assert np.mean([each.success for each in episodes]) == before[-1]["train/success"]
    assert np.abs(estimates.credit).mean() == pytest.approx(before[-1]["credit/mean_abs"])
    assert load_config("run/config.yaml") == settings
    command("export", "run", "policy")
    assert AutoModelForCausalLM.from_pretrained("policy").config.num_hidden_layers == 1

    upgraded = []
    if release == "fa69023":  # the changelog's step for its module names
        file = Path("centred_credit.py")
        file.write_text(
            file.read_text().replace("ray.advantage", "ray.method.outcome").replace("ray.episode", "ray.types")
        )
        upgraded = ["run.accept_changes=[algorithm.name]"]
    command("train", "run.yaml", "run.resume=true", f"run.rounds={last + 1}", *upgraded)
    *kept, new = metrics("run")
    assert kept == before
    assert (new["policy/version"], new["estimator/history_rows"]) == (last + 1, before[-1]["estimator/history_rows"])
    resumed = RunFolder("run").config()
    assert (resumed.algorithm, resumed.credit, resumed.run.keep_checkpoints) == (
        settings.algorithm,
        settings.credit,
        2 if release == "ea8e45b" else None,
    )
    if release == "fa69023":
        assert (new["credit/mean_abs"] > 0, new["estimator/gate"]) == (True, 1)  # the gate that it began with
        assert new["estimator/skill_labels"] > before[-1]["estimator/skill_labels"]
    command("report", "run")
    assert episodes[0].assignment.task in data_in("run/report.html")


def test_a_critic_and_its_optimizer_are_restored(unpack):
    unpack("ea8e45b")
    command("train", "ppo/config.yaml", "run.dir=ppo", "run.resume=true", "run.rounds=3", "run.keep_checkpoints=2")
    old, new = (Path(f"ppo/checkpoints/round-00000{round}/critic") for round in (2, 3))
    before, after = load_file(old / "weights.safetensors"), load_file(new / "weights-000.safetensors")
    assert 0 < max(np.abs(after[name] - before[name]).max() for name in before) < 1e-4
    earlier, later = (json.loads((each / "optimizer/counts.json").read_text())["steps"] for each in (old, new))
    assert all(later[name] > earlier[name] > 2 for name in earlier)


def test_values_that_were_stored_in_the_rewards_own_scale_are_rescaled(unpack):
    unpack("ea8e45b")
    file = "algorithms/t2spo-gae/arrays.safetensors"
    stored = load_file(file)
    save_file(stored | {name: 20 * stored[name] - 5 for name in ("labels", "extremes")}, file)
    restored = make_algorithm(
        "t2spo-gae", [*runpy.run_path("saved_algorithm.py")["SETTINGS"], "estimator.features=words"]
    )
    restored.restore("algorithms/t2spo-gae")
    assert restored._memory.estimator.history.labels == pytest.approx(stored["labels"])


@pytest.mark.parametrize(
    ("release", "name"),
    [*product(["16cc6ea", "ea8e45b"], ["t2spo-graph", "t2spo"]), ("ea8e45b", "t2spo-gae")],
)
def test_a_saved_algorithm_goes_on_with_its_history(unpack, release, name):
    unpack(release)
    program = runpy.run_path("saved_algorithm.py")
    upgraded = ["estimator.name=tabpfn"] * (release == "16cc6ea")  # the changelog's step for its checkpoint
    settings = [*program["SETTINGS"], "estimator.features=words", *upgraded]
    restored, fresh = (make_algorithm(name, settings) for _ in range(2))
    restored.restore(f"algorithms/{name}")
    for algorithm in (restored, fresh):
        algorithm.advantages(program["BATCH"])
    stored = load_file(f"algorithms/{name}/arrays.safetensors")
    history = restored._memory.estimator.history
    rows = len(stored["labels"])
    assert history.labels[:rows].tolist() == stored["labels"].tolist()
    assert history.features[:rows, :9].tolist() == stored["features"][:, :9].tolist()
    assert len(history) == rows + fresh.metrics["estimator/history_rows"]
    assert {"estimator/trust", "estimator/skill"} & (restored.metrics.keys() - fresh.metrics.keys())
