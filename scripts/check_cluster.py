"""Checks that the paper's recipes run on a Ray cluster, as they are installed there.

    python scripts/check_cluster.py FOLDER [--alfworld DATA] [--webshop DATA] [KEY=VALUE ...]

Run it where `ray job submit` reaches the cluster. FOLDER is new, and is an S3 URL or an absolute path that this machine
shares with every node. `alfworld-1.5b` trains for two rounds, is stopped, resumes for a third, and is exported. Then
`webshop-1.5b` trains for one round. With one GPU the actors share it, and with none a small model takes small batches.
"""

import argparse
import re
import subprocess
import sys
import time
import uuid
from pathlib import Path
from tempfile import TemporaryDirectory

from t2spo_ray.runs.folder import RunFolder

RAY = str(Path(sys.executable).with_name("ray"))
T2SPO = ["python", "-m", "t2spo_ray"]
ONE_GPU = [
    "run.shared_gpu=true",
    "rollout={gpus: 0.4, vllm: {gpu_memory_utilization: 0.35}}",
    "estimator.gpus=0.1",
    "learner.gpus=0.5",
]
NO_GPU = [
    "model={name: HuggingFaceTB/SmolLM2-135M-Instruct, dtype: float32}",
    "estimator={checkpoint: mini-pfn, gpus: 0}",
    "learner={gpus: 0, microbatch_tokens: 2048}",
    "rollout={gpus: 0, tasks: 2, group_size: 2, max_reply_tokens: 16}",
    "env.max_steps=2",
    "eval.every=0",
]


def submit(command: list[str], *options: str) -> str:
    """Run a command as a Ray job, and return what `ray job submit` printed. A job that fails ends the check."""
    print("$ ray job submit --", *command, flush=True)
    job = subprocess.run([RAY, "job", "submit", *options, "--", *command], capture_output=True, text=True)
    if job.returncode:
        sys.exit(f"{job.stdout}{job.stderr}\nThat job failed")
    return job.stdout


def count_gpus() -> int:
    """The GPUs that the cluster has now."""
    program = "import ray; ray.init(); print('GPUs:', int(ray.cluster_resources().get('GPU', 0)))"
    return int(re.findall(r"^GPUs: (\d+)", submit(["python", "-c", program]), re.MULTILINE)[0])


def train_and_stop(command: list[str], run: RunFolder, rounds: int) -> None:
    """Submit a training job, and stop it as a user would once it has logged this many rounds."""
    name = f"check-{uuid.uuid4().hex[:8]}"
    submit(command, "--no-wait", f"--submission-id={name}")
    with subprocess.Popen([RAY, "job", "logs", "--follow", name]) as logs:
        while not any(line["round"] >= rounds for line in run.metrics()):
            if logs.poll() is not None:
                sys.exit("That job ended too early")
            time.sleep(1)
        subprocess.run([RAY, "job", "stop", name], check=True)


def require(condition: bool, what: str) -> None:
    """Print that something holds, or end the check."""
    if not condition:
        sys.exit(f"FAILED  {what}")
    print(f"ok      {what}", flush=True)


def require_rounds(run: RunFolder, rounds: int) -> None:
    """Check that a run trained and saved these rounds. Each compared its engines with its learner."""
    trained = [line for line in run.metrics() if line["round"]]
    require([line["policy/version"] for line in trained] == [*range(1, rounds + 1)], f"{run} logged {rounds} rounds")
    require(run.latest().round == rounds, f"round {rounds} has a checkpoint")
    gap = max(line["policy/sampler_gap"] for line in trained)
    print(f"        the engines were at most {gap:.1e} nats from the learner")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--alfworld", default="null", help="the games; by default where `t2spo data` puts them")
    parser.add_argument("--webshop", default="null", help="the shop; likewise")
    args = parser.parse_intermixed_args()
    hardware = {0: NO_GPU, 1: ONE_GPU}.get(count_gpus(), [])
    settings = [*hardware, "wandb.mode=offline", *args.overrides]

    games = RunFolder(f"{args.folder}/alfworld")
    train = [*T2SPO, "train", "alfworld-1.5b", *settings, f"env.data={args.alfworld}", f"run.dir={games}"]
    train_and_stop(train, games, rounds=2)
    stopped = games.latest().round
    require(stopped >= 2, f"`ray job stop` saved round {stopped}")
    submit([*train, "run.resume=true", f"run.rounds={stopped + 1}"])
    require_rounds(games, stopped + 1)
    require(any(name.startswith("offline-run") for name in games.store.names("wandb")), "wandb logged offline")
    with TemporaryDirectory() as scratch:
        subprocess.run([sys.executable, "-m", "t2spo_ray", "export", str(games), f"{scratch}/policy"], check=True)
        from transformers import AutoModelForCausalLM

        _, report = AutoModelForCausalLM.from_pretrained(f"{scratch}/policy", output_loading_info=True)
        require(not report["missing_keys"], "the export loads in transformers")

    shop = RunFolder(f"{args.folder}/webshop")
    submit([*T2SPO, "train", "webshop-1.5b", *settings, f"env.data={args.webshop}", f"run.dir={shop}", "run.rounds=1"])
    require_rounds(shop, 1)


if __name__ == "__main__":
    main()
