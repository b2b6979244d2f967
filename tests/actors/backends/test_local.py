"""Whole runs without Ray, for every algorithm, and the commands that read them."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from actors.driver import launch
from t2spo_ray import Trajectory, make_algorithm
from t2spo_ray.config.loading import bundled, dump_config, override
from t2spo_ray.errors import ConfigError, ModelError
from t2spo_ray.method.estimator.checkpoint import MAKERS, NAMED
from t2spo_ray.runs.episode_file import read_episodes, read_steps
from t2spo_ray.runs.folder import RunFolder
from t2spo_ray.types import by_episode
from tests.commands import ROOT, command, metrics, results, t2spo
from tests.helpers import ON_REWARDS, PAPER, SMALL, T2SPO_GIGPO, Learner, gap, small

pytestmark = pytest.mark.slow

OWN = f"{ROOT}/examples/centred_credit.py:advantage"


def train(policy, folder, *options):
    settings = ["run.ray=false", "run.rounds=3", "wandb.mode=disabled", "warmstart.steps=0", "rollout.tasks=5"]
    launch.train(small(*settings, f"model.name={policy}", f"run.dir={folder}", "learner.lr=1e-3", *options))
    return metrics(folder)


@pytest.fixture(scope="module")
def lora(policy, tmp_path_factory):
    options = ["learner.lora.rank=4", "run.checkpoint_every=2", "env.generator.task_types=[pick,look]"]
    train(policy, folder := tmp_path_factory.mktemp("lora"), *options)
    return folder


def test_every_algorithm_trains_and_in_its_own_way(policy, tmp_path):
    weights = set()
    for number, name in enumerate([*ON_REWARDS, T2SPO_GIGPO, OWN]):
        by_distance, by_value = name in ("t2spo", "t2spo-ppo", T2SPO_GIGPO, OWN), name in ("t2spo-gae", "t2spo-graph")
        options = [*PAPER * by_distance, *["estimator.min_support=8"] * by_value, f"algorithm.name={name}"]
        lines = train(policy, folder := tmp_path / str(number), *options, "eval.every=0")
        assert (lines[-1]["credit/mean_abs"] > 0) == (by_distance or by_value or name == "graph")
        assert ("policy/value_loss" in lines[-1]) == name.endswith("ppo")
        assert (lines[-1]["credit/cut_off"] > 0) == (name in ("t2spo", T2SPO_GIGPO, OWN))
        assert all(line["policy/grad_norm"] > 0 and line["policy/sampler_gap_max"] < 2e-4 for line in lines[1:])
        weights.add((folder / "checkpoints/round-000003/model.safetensors").read_bytes())
    assert len(weights) >= len(ON_REWARDS) + 1  # t2spo-graph is graph until its estimator has earned trust
    assert (folder / "algorithm.py").read_bytes() == (ROOT / "examples/centred_credit.py").read_bytes()


def test_a_seeded_history_gives_credit_in_round_one_and_ppo_resumes_exactly(policy, lora, tmp_path):
    options = [*PAPER, f"estimator.seed_episodes={lora}", "algorithm.name=t2spo-ppo", "eval.every=0"]
    steady = train(policy, tmp_path / "steady", *options, "run.checkpoint_every=1")
    assert steady[1]["credit/mean_abs"] > 0
    shutil.copytree(tmp_path / "steady", tmp_path / "cut", ignore=shutil.ignore_patterns("round-000003"))
    assert results(train(policy, tmp_path / "cut", *options, "run.resume=true")) == results(steady)


@pytest.mark.parametrize(("name", "features"), [("t2spo-graph", "words"), ("t2spo-gae", "auto")])
def test_predicted_values_resume_exactly_and_give_the_advantages_that_any_trainer_would_get(
    policy, tmp_path, name, features
):
    options = [f"algorithm.name={name}", f"estimator.features={features}", "eval.every=0", "run.rounds=5"]
    options += ["rollout.tasks=8", "estimator.min_support=8"]
    steady = train(policy, tmp_path / "steady", *options, "run.checkpoint_every=3")
    assert steady[-1]["estimator/trust"] > 0
    assert steady[-1]["estimator/correlation"] > 0
    assert "encoder" not in RunFolder(tmp_path / "steady").manifest()
    shutil.copytree(tmp_path / "steady", tmp_path / "cut", ignore=shutil.ignore_patterns("round-000005"))
    assert results(train(policy, tmp_path / "cut", *options, "run.resume=true")) == results(steady)

    def trajectory(episode):
        steps, states = episode.steps, [*episode.steps, episode.final]
        return Trajectory(
            episode.goal,
            [step.observation for step in steps] + [episode.final_observation],
            [step.action for step in steps],
            episode.ending,
            episode.assignment.group,
            *([getattr(state, field) for state in states] for field in ("actions", "deeds", "key")),
            [step.reward for step in steps],
            features=next(hidden, None),
        )

    outside = make_algorithm(name, ["estimator.min_support=8"])
    reader = Learner(policy, small("estimator.features=hidden"))
    for file in sorted((tmp_path / "steady").glob("episodes/train-*")):
        episodes, _ = read_episodes(file)
        hidden = iter(by_episode(reader.read(episodes)["hidden"], episodes) if features == "auto" else ())
        found = np.concatenate(outside.advantages([*map(trajectory, episodes)]))
        assert read_steps(file)["advantage"].to_numpy() == pytest.approx(found, abs=1e-6)


def test_eval_repeats_a_runs_own_evaluation_by_task_type(policy, lora, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    start, *_, last = metrics(lora)
    for arguments, line in [([lora], last), ([lora / "checkpoints/round-000003"], last), ([lora, "--round=0"], start)]:
        found = json.loads(command("eval", *arguments, "--json"))
        assert found["all"]["success"]["low"] <= line["eval/success"] == found["all"]["success"]["value"]
        assert {kind: found[kind]["success"]["value"] for kind in ("pick", "look")} == {
            kind: line[f"eval/success_{kind}"] for kind in ("pick", "look")
        }
    assert re.search(
        r"\| all +\| 9 .*\[.*valid_unseen",
        command("eval", policy, "quickstart", *SMALL, "eval.split=valid_unseen"),
        re.S,
    )
    with pytest.raises(ConfigError, match="name a recipe"):
        command("eval", policy)
    with pytest.raises(ConfigError, match="these rounds: 2, 3"):
        command("eval", lora, "--round=1")


def test_an_export_holds_the_weights_that_played(lora, tmp_path):
    episodes, _ = read_episodes(lora / "episodes/train-000003.parquet")
    command("export", lora, tmp_path / "merged", "--round=2", "--merge")
    assert gap(Learner(tmp_path / "merged", small()), episodes) < 2e-4
    assert "LoRA adapter" in command("export", lora, tmp_path / "adapter", "--round=2")
    assert not {"optimizer", "memory"} & {path.name for path in (tmp_path / "adapter").iterdir()}
    ids = torch.tensor([episodes[0].steps[0].prompt.tolist()])
    logits = (AutoModelForCausalLM.from_pretrained(tmp_path / name)(ids).logits for name in ("adapter", "merged"))
    torch.testing.assert_close(*logits, atol=1e-4, rtol=0)
    pinned = shutil.copytree(lora, tmp_path / "pinned")
    (pinned / "config.yaml").write_bytes(dump_config(override(RunFolder(lora).config(), ["model.revision=0123456"])))
    command("export", pinned, tmp_path / "named")
    assert json.loads((tmp_path / "named/adapter_config.json").read_text())["revision"] == "0123456"
    with pytest.raises(ConfigError, match="never overwritten"):
        command("export", lora, tmp_path / "merged")


def test_a_local_run_imports_no_ray_and_logs_the_algorithms_metrics(policy, tmp_path):
    options = ["run.ray=false", "run.rounds=1", "wandb.mode=disabled", "warmstart.steps=0", f"model.name={policy}"]
    options += [f"algorithm.name={ROOT}/examples/step_cost.py:StepCost", "algorithm.options.cost=1", "eval.every=0"]
    result = t2spo("train", *SMALL, *options, f"run.dir={tmp_path}", python=["-X", "importtime"])
    assert result.returncode == 0, result.stderr[-2000:]
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert ("torch" in imported, "ray" in imported) == (True, False)
    assert 0 <= metrics(tmp_path)[-1]["algorithm/idle_share"] < 1


def test_the_doctor_passes_a_sound_config_and_lists_every_fault_of_another(policy):
    sound = [*SMALL, "run.ray=false", f"model.name={policy}"]
    assert {line.split()[0] for line in command("doctor", *sound).splitlines()} == {"ok"}
    with pytest.raises(
        ConfigError, match=r"Mend: run folder, data, estimator, resources$" if not torch.cuda.is_available() else "data"
    ):
        command(
            "doctor",
            *sound,
            "env.data=nowhere",
            "estimator={name: tabpfn, checkpoint: none.ckpt}",
            f"run.dir={policy}",
            "learner.gpus=1",
        )
    with pytest.raises(ConfigError, match="Mend: prompts"):
        command("doctor", *sound, "rollout.max_prompt_tokens=9")


def test_configs_lists_every_recipe():
    assert [line.split()[0] for line in command("configs").splitlines()] == [*bundled()]


def test_a_run_and_its_export_give_the_same_episodes_and_several_samples_are_reported(lora, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command("export", lora, tmp_path / "export", "--merge")
    sampling = ["eval.samples=4", "eval.temperature=1.5"]
    ours = command("eval", lora, *sampling, "--json")
    assert command("eval", tmp_path / "export", f"{lora}/config.yaml", *sampling, "--json") == ours
    assert command("eval", lora, *sampling, "run.seed=1", "--json") != ours
    assert json.loads(ours)["all"]["success"]["value"] < json.loads(ours)["all"]["pass_at_k"]["value"]
    assert re.search(r"avg@4 .* pass@4", command("eval", lora, *sampling))


def test_an_export_names_prior_labs_licence_only_if_their_checkpoint_was_used(lora, tmp_path):
    assert "licence" not in command("export", lora, tmp_path / "ours")
    assert f"wrote round {RunFolder(lora).best()} " in command("export", lora, tmp_path / "best", "--best")
    manifest = json.loads((file := Path(shutil.copytree(lora, tmp_path / "run"), "manifest.json")).read_text())
    file.write_text(json.dumps(manifest | {"estimator": {"maker": MAKERS[NAMED["tabpfn-v2"][1]]}}))
    assert 'begins with "TabPFN"' in command("export", tmp_path / "run", tmp_path / "theirs")


def test_a_models_own_code_runs_only_when_trusted_and_is_saved_with_it(policy, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    shutil.copytree(policy, own := tmp_path / "own")
    (own / "mine.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class MyConfig(LlamaConfig): model_type = 'mine'\n"
        "class MyModel(LlamaForCausalLM): config_class = MyConfig\n"
    )
    classes = {"AutoConfig": "mine.MyConfig", "AutoModelForCausalLM": "mine.MyModel"}
    shape = json.loads((own / "config.json").read_text()) | {"model_type": "mine", "auto_map": classes}
    (own / "config.json").write_text(json.dumps(shape))
    with pytest.raises(ModelError, match=r"set model.trust_remote_code=true"):
        train(own, tmp_path / "refused", "algorithm.name=grpo")
    train(own, tmp_path / "run", "algorithm.name=grpo", "model.trust_remote_code=true", "run.rounds=1", "eval.every=0")
    command("export", tmp_path / "run", tmp_path / "export")
    assert (tmp_path / "export/mine.py").exists()
