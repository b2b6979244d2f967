"""Checks for the compiler and the headers that `torch.compile` and vLLM need as they run. Slim images lack both."""

import os
import shutil
import subprocess
import sysconfig

from t2spo_ray.config import Config


def compiling_sections(config: Config) -> dict[str, str]:
    """The config sections whose actors compile code, each with a setting that would spare them that."""
    rollout = config.rollout
    found = {"learner": "learner.compile=false"} if config.learner.compile else {}
    if rollout.engine == "vllm" and rollout.gpus:  # it has Triton kernels, also in eager mode
        found["rollout"] = "rollout.engine=transformers"
    elif rollout.engine == "vllm" and rollout.vllm.cpu_compile:
        found["rollout"] = "rollout.vllm.cpu_compile=false"
    return found


def compiler_fault(*, on_gpu: bool) -> str:
    """Why this machine cannot build a Python extension, or an empty string. Triton builds in C, and Inductor in C++."""
    variable, names, language = ("CC", ["gcc", "clang"], "c") if on_gpu else ("CXX", ["g++"], "c++")
    names = [os.environ[variable]] if variable in os.environ else names
    compiler = next(filter(None, map(shutil.which, names)), None)
    if not compiler:
        return f"there is no {' or '.join(names)}"
    include = sysconfig.get_path("include", "posix_prefix")
    command = [compiler, "-fsyntax-only", f"-I{include}", "-x", language, "-"]
    result = subprocess.run(command, input="#include <Python.h>", capture_output=True, text=True, errors="replace")
    return f"{compiler} cannot include Python.h from {include}" if result.returncode else ""
