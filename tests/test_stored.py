"""What earlier releases stored still opens, with the programs that it was made with."""

import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file
from transformers import AutoModelForCausalLM

from t2spo_ray import make_algorithm
from t2spo_ray.config.loading import load_config
from t2spo_ray.runs.episode_file import read_episodes
from t2spo_ray.runs.folder import RunFolder
from tests.commands import ROOT, command, metrics


@pytest.fixture
def unpack(tmp_path, monkeypatch):
    def unpack(release):
        monkeypatch.chdir(shutil.copytree(ROOT / "tests/stored" / release, tmp_path / "work"))
        shutil.unpack_archive("run.tar.xz")

    return unpack


@pytest.mark.slow
@pytest.mark.parametrize("release", ["fa69023", "16cc6ea"])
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
    assert (new["policy/version"], new["estimator/history_rows"]) == (last + 1, 24)
    resumed = RunFolder("run").config()
    assert (resumed.algorithm, resumed.credit, resumed.run.keep_checkpoints) == (
        settings.algorithm,
        settings.credit,
        None,
    )
    if release == "fa69023":
        assert (new["credit/mean_abs"] > 0, new["estimator/gate"]) == (True, 1)  # the gate that it began with
        assert new["estimator/skill_labels"] > before[-1]["estimator/skill_labels"]
    command("report", "run")
    assert episodes[0].assignment.task in Path("run/report.html").read_text()


@pytest.mark.parametrize("name", ["t2spo-graph", "t2spo"])
def test_a_saved_algorithm_goes_on_with_its_history(unpack, name):
    unpack("16cc6ea")
    program = runpy.run_path("saved_algorithm.py")
    restored, fresh = (make_algorithm(name, [*program["SETTINGS"], "estimator.features=words"]) for _ in range(2))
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
