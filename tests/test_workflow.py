"""Runs the commands of docs/workflow.md, with a tiny model in place of each real one, and vLLM's own server."""

import json
import re
import shlex
import shutil
import sys
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from urllib.request import urlopen

import pytest

from t2spo_ray.runs.folder import RunFolder
from tests.commands import EAGER, ROOT, command, environment, metrics, started
from tests.servers import free_ports, until

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("vllm"), reason="vLLM is not installed")]

TINY = ["model={name: tiny, dtype: float32, tiny: {layers: 2, heads: 2}}", "warmstart={steps: 120, lr: 3e-3}"]
TINY += ["rollout.max_reply_tokens=80", "wandb.mode=disabled"]
SMALLER = {
    "eval": ["--tasks=8", "rollout.max_reply_tokens=80"],
    "train": [*TINY, "run.rounds=2", "eval.every=1", "learner.lr=1e-3"],
}
ON_A_CPU = ["--enforce-eager", "--max-model-len=1024", "--dtype=float32", "--distributed-executor-backend=uni"]
VARIABLES = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_HOST_IP": "127.0.0.1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
VARIABLES |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0", "GLOO_SOCKET_IFNAME": "lo", **EAGER}


def serve(arguments, stack, log):
    def is_ready():
        assert server.poll() is None
        with suppress(OSError):
            return urlopen(f"http://127.0.0.1:{arguments[arguments.index('--port') + 1]}/health").status == 200

    # What `vllm serve` runs. The command itself asks for the version of a package `vllm`, which the CPU build is not.
    vllm = [sys.executable, "-m", "vllm.entrypoints.launchers.api_server.entry", "--model", *arguments[1:], *ON_A_CPU]
    server = stack.enter_context(started(vllm, log, env=environment(**VARIABLES)))
    until(is_ready)


def test_the_page_leads_from_a_baseline_to_a_served_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")
    # A tiny model is strong only on a few tasks that it knows by heart.
    shown = (tmp_path / "examples/sql/format.jsonl").read_text().splitlines(keepends=True)
    right = {
        json.loads(line)["messages"][0]["content"]: line
        for line in shown[:32]
        if re.search("FROM staff2.*FROM teams1", line)
    }
    header, *tasks = (tmp_path / "examples/sql/train.csv").read_text().splitlines(keepends=True)
    (tmp_path / "examples/sql/format.jsonl").write_text("".join(right.values()))
    (tmp_path / "examples/sql/train.csv").write_text(
        "".join([header, *(each for each in tasks if each.split(",")[0] in right)])
    )
    command("warmstart", "examples/sql/env.yaml", *TINY, "run.dir=strong")
    page = (ROOT / "docs/workflow.md").read_text().replace("Qwen/Qwen2.5-7B-Instruct", "strong/warmstart")
    for written, port in zip(("8000", "8001"), free_ports(2), strict=True):
        page = re.sub(rf"\b{written}\b", str(port), page)
    with ExitStack() as stack:
        for number, line in enumerate(re.findall(r"^    (\S.*)", page, re.M)):
            program, *arguments = shlex.split(line)
            if program == "vllm":
                stack.close()
                serve(arguments, stack, tmp_path / f"{number}.log")
            else:
                known = ["eval.split=train", "eval.samples=4"] * ("run.dir=runs/served" in arguments)
                print(command(*arguments, *SMALLER.get(arguments[0], ()), *known))

    teacher = metrics("runs/teacher")[0]
    assert teacher["eval/success"] > 0.25
    assert any(line["train/success"] for line in metrics("runs/sql")[1:])  # which only the demonstrations can teach
    taught = [json.loads(line)["messages"] for line in (tmp_path / "demos.jsonl").read_text().splitlines()]
    assert len(taught) == round(len(right) * teacher["eval/pass_at_k"])
    assert (
        RunFolder("runs/sql").required_config().held_out_split == "valid"
        and (tmp_path / "runs/sql/report.html").exists()
    )
    (own,), (served,) = metrics(*tmp_path.glob("runs/eval-*")), metrics("runs/served")
    assert own["round"] == RunFolder("runs/sql").best() and own["eval/episodes"] == 8
    assert served["eval/success"] > 0 and served["eval/set_aside"] == 0  # so vLLM read the export's tool calls
