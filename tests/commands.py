"""Runs `t2spo` as a user would, and reads what it leaves."""

import json
import os
import struct
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import psutil
import pytest
from typer.testing import CliRunner
from wandb.proto.wandb_internal_pb2 import Record

from actors import QUIET
from t2spo_ray.cli.commands import app, main
from t2spo_ray.runs.folder import RunFolder

ROOT = Path(__file__).parents[1]
STARTUP = ROOT / "tests/startup"
HALLWAY = ["run.rounds=10", "rollout.workers=1", "rollout.tasks=8", "warmstart.steps=150", "estimator.min_support=16"]
HALLWAY += ["warmstart.episodes=300", "eval.temperature=1", "estimator.history_rows=256", "run.save_best=false"]
EAGER = {"TORCH_COMPILE_DISABLE": "1"}  # vLLM would compile some activations, even with `enforce_eager`
ONE_THREAD = ["learner.threads=1", "rollout.threads=1", "estimator.threads=1"]
HALLWAY += ONE_THREAD  # another number rounds differently, and the tests' clusters have nodes of one CPU


def environment(**extra):
    """With no wandb key or mode, and with none of the variables that the product must set by itself."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("WANDB_")}
    kept = {name: value for name, value in kept.items() if name not in (*QUIET, "DO_NOT_TRACK")}
    return kept | {"NETRC": os.devnull, "HF_HUB_OFFLINE": "1", "PYTHONPATH": f"{ROOT}{os.pathsep}{STARTUP}"} | extra


def command(*arguments, input=None):
    """The output of a `t2spo` command in this process. Its errors are raised."""
    return CliRunner().invoke(app, [*map(str, arguments)], input=input, catch_exceptions=False).stdout


def refusal(*arguments):
    """The error that a `t2spo` command ends with in this process, in place of a traceback."""
    with patch.object(sys, "argv", ["t2spo", *map(str, arguments)]), pytest.raises(SystemExit) as ended:
        main()
    assert str(ended.value).startswith("error: ")
    return str(ended.value)


def t2spo(*arguments, under=(), python=(), cwd=None, **extra):
    command = [*under, sys.executable, *python, "-m", "t2spo_ray", *map(str, arguments)]
    return subprocess.run(
        command,
        cwd=cwd,
        env=environment(**extra),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=900,
    )


@contextmanager
def started(command, log, **options):
    """A command in a process group of its own, which is ended with it. Its output goes to the file."""
    with log.open("wb") as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        process = psutil.Popen([*map(str, command)], start_new_session=True, **streams, **options)
    try:
        yield process
    finally:
        kill_tree(process)
        print(log.read_text())


def kill_tree(process):
    with suppress(psutil.NoSuchProcess):
        for each in [process, *process.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                each.kill()
    process.wait()


def results(lines):
    """Metrics without those of the machine."""
    return [{key: value for key, value in line.items() if not key.startswith(("time/", "system/"))} for line in lines]


def metrics(folder):
    return [json.loads(line) for line in (RunFolder(folder).store.read("metrics.jsonl") or b"").split(b"\n")[:-1]]


def wandb_history(folder):
    """A .wandb file is a 7-byte header and then a LevelDB log: fragments of records, in blocks of 32 KiB."""
    file = max(folder.glob("wandb/offline-run-*/run-*.wandb"))
    data, pending, history = file.read_bytes(), b"", []
    for start in range(0, len(data), 32768):
        block = data[start : start + 32768][7 if start == 0 else 0 :]
        while len(block) >= 7:
            size, kind = struct.unpack("<4xHB", block[:7])
            pending, block = pending + block[7 : 7 + size], block[7 + size :]
            if kind in (1, 4):  # a whole record, or the last fragment of one
                if items := Record.FromString(pending).history.item:
                    history.append(
                        {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items}
                    )
                pending = b""
    return history
