"""Programs and run folders of the released `fa69023` keep working."""

import ast
import importlib
import inspect
import json
import pkgutil
import shutil
import subprocess
import sys
from dataclasses import fields, is_dataclass
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

from t2spo_ray.cli.commands import app
from t2spo_ray.compat.aliases import KEYWORDS, MODULES, NAMES
from t2spo_ray.config.loading import load_config
from t2spo_ray.runs.episode_file import read_episodes
from t2spo_ray.runs.resume import DEFAULTS, with_saved_defaults
from tests.commands import ROOT, environment, metrics
from tests.helpers import episode

RELEASED = Path(__file__).with_name("fa69023")
SURFACE = json.loads((RELEASED / "names.json").read_text())


def has_member(kind, name):
    """Also if only its instances have it."""
    declared = hasattr(kind, name) or any(name in inspect.get_annotations(base) for base in kind.__mro__)
    return declared or any(name in code.co_names for base in kind.__mro__ for code in method_codes(base))


def method_codes(kind):
    return [inspect.unwrap(each).__code__ for each in vars(kind).values() if inspect.isfunction(each)]


def assert_takes(found, arguments):
    """The released arguments have their places still, and their names or an alias."""
    function = found.__init__ if inspect.isclass(found) else found
    renamed = next((names for path, names in KEYWORDS.items() if function is pkgutil.resolve_name(path)), {})
    expected = [renamed.get(name, name) for name in arguments]
    signature = inspect.signature(found)
    ours = [name for name, each in signature.parameters.items() if name != "self" and each.kind != each.VAR_POSITIONAL]
    positional = expected[: expected.index("*")] if "*" in expected else expected
    assert ours[: len(positional)] == positional
    assert {*expected} - {"*"} <= {*ours}
    added = [signature.parameters[name] for name in ours if name not in expected]
    assert all(each.default is not each.empty or each.kind == each.VAR_KEYWORD for each in added)


@pytest.mark.parametrize("name", SURFACE)
def test_every_public_name_imports_and_takes_its_arguments(name):
    if ("vllm" in name or name == "actors.push") and not find_spec("vllm"):
        pytest.skip("vLLM is not installed")
    module = importlib.import_module(name)
    for path, arguments in SURFACE[name].items():
        owner, _, member = path.partition(".")
        found = getattr(module, owner)
        assert not member or has_member(found, member), path
        if path == "Trajectory":  # `states` is told from `group` by its type
            assert found("task", ["a", "b"], ["go"], "success", [["text"]]).states == [["text"]]
        elif arguments is not None:
            assert_takes(getattr(found, member) if member else found, arguments)


@pytest.mark.parametrize(
    "program",
    [
        "from envs import Kit, load",
        "from learner.ranks import whole",
        "from actors.rollout import EnvCrash",
        "import t2spo_ray; t2spo_ray.credit.step_credit, t2spo_ray.episode.Scores",
        "from t2spo_ray.advantage import *; grpo, outcomes",
    ],
)
def test_a_released_name_works_as_a_programs_first_import(program):
    subprocess.run(
        [sys.executable, "-W", "error::DeprecationWarning:__main__", "-c", program], env=environment(), check=True
    )


def test_a_moved_module_runs_as_a_command():
    command = [sys.executable, "-m", "t2spo_ray.estimator.mini_pfn.pretrain", "--help"]
    assert "--seconds" in subprocess.run(command, env=environment(), check=True, capture_output=True, text=True).stdout


def test_released_functions_keywords_and_patches_do_their_work(monkeypatch):
    from actors.loop import Loop
    from t2spo_ray.estimator.history import steps_left

    from actors.driver.trainer import Trainer
    from t2spo_ray import advantage
    from t2spo_ray.config import AlgorithmConfig, Config

    batch, config = [episode(2), episode(1, "truncated")], AlgorithmConfig(ppo={"gamma": 1, "lam": 1})
    assert advantage.load_algorithm("rloo")(batch, np.ones(3), config).tolist() == [11, 11, -9]
    assert advantage.gae(batch, np.zeros(3), config, np.zeros(3), beyond=np.array([7.0]))[0].tolist() == [10, 10, 7]
    assert [each.tolist() for each in steps_left(batch)] == [[True, True, False], [2, 1]]
    assert (Config().has_credit, config.has_critic, AlgorithmConfig(name="ppo").has_critic) == (True, False, True)
    assert is_dataclass(Loop) and len(fields(Loop)) <= len(fields(Trainer))
    monkeypatch.setattr(advantage, "EPS", 50**0.5)
    assert advantage.grpo(batch, np.zeros(3), config)[0] == pytest.approx(5 / (2 * 50**0.5))


def test_our_own_code_uses_no_alias():
    sources = [
        path
        for folder in ("t2spo_ray", "actors", "learner", "envs", "benchmarks", "examples", "tests")
        for path in (ROOT / folder).rglob("*.py")
        if "compat" not in path.parts
    ]
    assert len(sources) > 100
    for path in sources:
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                assert not {each.name for each in node.names} & {*MODULES}, path
            elif isinstance(node, ast.ImportFrom):
                assert not {node.module, *(f"{node.module}.{each.name}" for each in node.names)} & {*MODULES}, path
                assert not {each.name for each in node.names} & {*NAMES.get(node.module, ())}, path


def test_its_run_folder_is_reported_exported_and_resumed_with_its_examples(tmp_path, monkeypatch):
    def command(*arguments):
        return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout

    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "work"))
    shutil.unpack_archive("run.tar.xz")
    before = metrics("run")
    episodes, estimates = read_episodes(Path("run/episodes/train-000002.parquet"))
    assert np.mean([each.success for each in episodes]) == before[2]["train/success"]
    assert np.abs(estimates.credit).mean() == pytest.approx(before[2]["credit/mean_abs"])
    command("export", "run", "policy")
    assert AutoModelForCausalLM.from_pretrained("policy").config.num_hidden_layers == 1

    command("train", "run.yaml", "run.resume=true", "run.rounds=3")
    *kept, new = metrics("run")
    assert kept == before
    assert new["policy/version"] == 3
    assert (new["credit/mean_abs"] > 0, new["estimator/gate"]) == (True, 1)  # the gate that it began with
    assert new["estimator/skill_labels"] > before[2]["estimator/skill_labels"]
    command("report", "run")
    assert episodes[0].assignment.task in Path("run/report.html").read_text()


def test_a_released_quickstart_run_keeps_its_algorithm_and_a_new_one_does_not_hide_a_change():
    today, then = load_config("quickstart"), load_config("quickstart", ["credit.gate_by=constant"])
    assert with_saved_defaults(today, then, {}) == then != today
    assert with_saved_defaults(today, then, {"defaults": DEFAULTS}) == today


@pytest.mark.parametrize("recipe", ["alfworld-1.5b", "webshop-7b"])
def test_a_released_paper_scale_run_resumes_with_its_own_prompt_and_shuffling(recipe):
    today, then = load_config(recipe), load_config(recipe, ["env.prompt=full", "learner.shuffle=steps"])
    assert with_saved_defaults(today, then, {}) == then != today
