"""The check for a compiler and `Python.h`, on machines that lack one of them."""

import shutil
import sysconfig

import pytest

from actors.driver import launch
from actors.driver.compilers import compiler_fault, compiling_sections
from actors.driver.doctor import run_checks
from t2spo_ray.config.loading import load_config
from t2spo_ray.errors import ConfigError
from tests.helpers import small


@pytest.mark.skipif(not shutil.which("g++"), reason="this machine has no compiler")
@pytest.mark.parametrize(("on_gpu", "variable"), [(True, "CC"), (False, "CXX")])
def test_what_is_missing_is_named(tmp_path, monkeypatch, on_gpu, variable):
    assert compiler_fault(on_gpu=on_gpu) == ""
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(tmp_path))
    assert f"cannot include Python.h from {tmp_path}" in compiler_fault(on_gpu=on_gpu)
    monkeypatch.setenv(variable, "no-such-compiler")
    assert compiler_fault(on_gpu=on_gpu) == "there is no no-such-compiler"


@pytest.mark.parametrize(
    ("recipe", "options", "sections"),
    [
        ("alfworld-1.5b", [], ["learner", "rollout"]),
        ("alfworld-1.5b", ["learner.compile=false", "rollout.vllm.enforce_eager=true"], ["rollout"]),
        ("quickstart", ["rollout.engine=vllm"], []),
        ("quickstart", ["rollout={engine: vllm, vllm: {cpu_compile: true}}"], ["rollout"]),
    ],
)
def test_the_actors_that_compile(recipe, options, sections):
    assert [*compiling_sections(load_config(recipe, options))] == sections


def test_the_doctor_and_a_run_refuse_a_slim_image_before_anything_is_made(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    config = small("run.ray=false", "learner.compile=true", f"run.dir={tmp_path}/run")
    assert run_checks(config, print) == ["compilers"]
    for start in (launch.train, launch.warmstart):
        with pytest.raises(ConfigError, match=r"there is no g\+\+.*learner\.compile=false"):
            start(config)
    assert not (tmp_path / "run").exists()
