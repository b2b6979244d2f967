"""On a resume, a key that the user does not set keeps its stored value."""

import pytest

from actors.driver.launch import choose_folder
from t2spo_ray.config import Config
from t2spo_ray.config.loading import load_config
from t2spo_ray.errors import ConfigError
from t2spo_ray.runs.folder import RunFolder


@pytest.fixture
def resume(tmp_path):
    """Resumes a run that began when the quickstart had other values than today."""
    began = load_config("quickstart", ["learner.lr=0.25", "algorithm.name=gigpo", "run.accept_changes=[run.seed]"])
    RunFolder(tmp_path / "run").describe(began, {"recipe": "quickstart"})
    RunFolder(tmp_path / "run").append_metrics({"round": 0})
    place = [f"run.dir={tmp_path}/run", "run.resume=true"]
    return lambda recipe, *overrides: choose_folder(load_config(recipe, [*place, *overrides]))[0]


@pytest.mark.parametrize("recipe", ["quickstart", None])
def test_neither_a_default_nor_the_bundled_recipe_changes_a_run(resume, recipe):
    config = resume(recipe)
    assert (config.learner.lr, config.algorithm.name, config.model.name) == (0.25, "gigpo", "tiny")


def test_what_is_typed_counts_even_if_it_is_the_default(resume, tmp_path):
    assert resume("quickstart", "learner.lr=1e-3").learner.lr == load_config().learner.lr == 1e-3
    (tmp_path / "mine.yaml").write_text("extends: quickstart\nlearner.lr: 1e-3")
    assert (resume(tmp_path / "mine.yaml").learner.lr, resume(tmp_path / "mine.yaml").algorithm.name) == (1e-3, "gigpo")
    with pytest.raises(ConfigError, match=r"algorithm\.name was 'gigpo'"):
        resume("quickstart", f"algorithm.name={load_config().algorithm.name}")


def test_a_config_that_was_built_in_python_sets_what_it_was_given(resume, tmp_path):
    config, _ = choose_folder(Config(run={"dir": str(tmp_path / "run"), "resume": True, "rounds": 77}))
    assert (config.run.rounds, config.learner.lr) == (77, 0.25)


def test_another_bundled_recipe_is_not_ignored(resume):
    with pytest.raises(ConfigError, match=r"model\.name was 'tiny'"):
        resume("laptop")


def test_an_accepted_change_is_not_accepted_for_ever(resume):
    with pytest.raises(ConfigError, match=r"run\.seed was 0"):
        resume("quickstart", "run.seed=1")


@pytest.mark.parametrize(
    "change",
    [
        f"model.revision={'a' * 40}",
        "model.tiny.layers=5",
        "model.chat_template=hermes",
        "learner.lora.rank=2",
        "warmstart.steps=1",
        "algorithm.feedback=success",
        "estimator.name=knn",
        "estimator.checkpoint=tabpfn-v2",
        "estimator.features=words",
        "estimator.encoder=other",
        "estimator.state_fields=[task]",
        "rollout.tasks=1",
        "env.max_steps=1",
    ],
)
def test_a_change_that_would_corrupt_the_run_is_refused_unless_it_is_accepted(resume, change):
    key = change.partition("=")[0]
    with pytest.raises(ConfigError, match=f"cannot resume: {key} was"):
        resume("quickstart", change)
    resume("quickstart", change, f"run.accept_changes=[{key}]")


def test_a_removed_key_is_dropped_from_a_stored_config_and_named_when_typed(resume, tmp_path):
    stored = tmp_path / "run/config.yaml"
    stored.write_text(stored.read_text() + "learner.early_reference: true\n")
    assert resume("quickstart").learner.lr == 0.25
    with pytest.raises(ConfigError, match=r"learner\.early_reference no longer exists"):
        load_config("quickstart", ["learner.early_reference=true"])


def test_runs_that_start_together_without_a_folder_each_get_their_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert len({choose_folder(Config())[1].name for _ in range(3)}) == 3
