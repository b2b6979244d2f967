"""A job on a head and two more nodes, with token authentication, which share a run folder in S3."""

import secrets
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub.constants import HF_HUB_CACHE

from t2spo_ray.runs.episode_file import read_episodes
from t2spo_ray.runs.folder import RunFolder
from tests.actors.driver.test_sweep import SMALL
from tests.commands import HALLWAY, ROOT, STARTUP, environment, kill_tree, metrics, results, started, t2spo
from tests.helpers import story
from tests.servers import free_ports, until

RAY = Path(sys.executable).with_name("ray")


@pytest.fixture(scope="module")
def cluster(s3, tmp_path_factory):
    """The last test takes a node away."""
    tmp_path = tmp_path_factory.mktemp("cluster")
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")  # or the head node queries cloud metadata
    env = environment(HOME=str(tmp_path), HF_HUB_CACHE=HF_HUB_CACHE, PYTHONPATH=str(STARTUP), PYTHONUNBUFFERED="1")
    env |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
    env["PATH"] = f"{RAY.parent}:{env['PATH']}"
    gcs, api, *agents = free_ports(5)
    with ExitStack() as stack:
        sockets = stack.enter_context(tempfile.TemporaryDirectory())  # pytest's folders are too long for a socket
        head = ["--head", f"--port={gcs}", f"--dashboard-port={api}"]
        worker = [f"--address=127.0.0.1:{gcs}", '--resources={"seat": 2}']
        nodes = []
        for number, options in enumerate([[*head, '--resources={"steady": 2}'], worker, worker]):
            command = [RAY, "start", "--block", "--num-cpus=1", "--object-store-memory=200000000", *options]
            command += [f"--dashboard-agent-listen-port={agents[number]}", "--min-worker-port=0", "--max-worker-port=0"]
            command += [f"--temp-dir={sockets}/{number}"]
            log, own = tmp_path / f"node-{number}.log", {"T2SPO_DATA": str(tmp_path / f"cache-{number}")}
            if number:  # which Ray lets join only with clusters turned on
                command = [*command, "--node-ip-address=127.0.0.1"]
                own["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "1"
            nodes.append(stack.enter_context(started(command, log, env=env | own)))
            until(lambda: "runtime started" in log.read_text() or nodes[-1].poll() is not None)  # noqa: B023
            assert nodes[-1].poll() is None
        env["RAY_API_SERVER_ADDRESS"] = f"http://127.0.0.1:{api}"
        yield SimpleNamespace(nodes=nodes, env=env)


def rollout_workers(node):
    return sum("ray::RolloutActor" in "".join(child.cmdline()) for child in node.children(recursive=True))


def test_a_sweep_runs_as_ray_jobs_and_shares_its_warm_start_through_s3(cluster, s3, tmp_path):
    url, address = f"{s3}/{secrets.token_hex(4)}", cluster.env["RAY_API_SERVER_ADDRESS"]
    sweep = ["sweep", "quickstart", *SMALL, "run.rounds=1", f"run.dir={url}", "algorithm.name=grpo,graph"]
    (tmp_path / "work").mkdir()
    result = t2spo(*sweep, f"--address={address}", cwd=tmp_path / "work", **cluster.env)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "area less grpo's" in result.stdout
    log = RunFolder(url).store.read("logs/algorithm.name-graph.log").decode()
    assert "Running entrypoint for job" in log and f"copied from {url}/algorithm.name-grpo" in log


def test_a_job_is_scaled_loses_a_node_is_stopped_and_resumed_and_nothing_changes(cluster, s3, hallway, tmp_path):
    url, closed = f"{s3}/{secrets.token_hex(4)}", tmp_path / "closed"
    (tmp_path / "data").mkdir()
    (tmp_path / "data/rooms").write_text("6")
    job = [sys.executable, "-m", "t2spo_ray", "train", *HALLWAY, f"run.dir={url}", "run.resume=true"]
    job += ["env.name=tests/actors/driver/gated.py", f"env.data={tmp_path}/data", f"env.options.gate={tmp_path}"]
    job += ["rollout.resources.seat=1", "learner.resources.steady=1", "estimator.resources.steady=1"]

    def submit(name, *more):
        command = [RAY, "job", "submit", f"--submission-id={name}", "--working-dir=.", "--", *job, *more]
        return started(command, tmp_path / name, cwd=ROOT, env=cluster.env)

    def wait_for(condition):
        until(lambda: condition() or submitted.poll() is not None)
        assert submitted.poll() is None

    def says(text):
        wait_for(lambda: text in (tmp_path / "first").read_text())

    def play_on(condition):
        closed.unlink()
        wait_for(condition)
        closed.touch()

    def forget_players():
        for player in tmp_path.glob("player-*"):
            player.unlink()

    with submit("first") as submitted:
        says("warm start")  # its demonstrations are played
        closed.touch()
        forget_players()
        says("joined; 1 at work")
        assert t2spo("scale", url, 3).returncode == 0
        says("joined; 3 at work")
        play_on(lambda: len(metrics(url)) > 2)
        assert len([*tmp_path.glob("player-*")]) == 3
        forget_players()
        wait_for(lambda: len([*tmp_path.glob("player-*")]) == 3)
        kill_tree(min(cluster.nodes[1:], key=rollout_workers))
        says("a rollout worker died")
        assert t2spo("scale", url, 1).returncode == 0
        says("left; 1 at work")
        play_on(lambda: len(metrics(url)) > 4)
        assert RunFolder(url).latest().round == 0
        subprocess.run([RAY, "job", "stop", "first"], env=cluster.env, check=True)
        submitted.wait(120)
    assert 4 <= RunFolder(url).latest().round < metrics(hallway)[-1]["round"]

    closed.unlink()
    with submit("refused", "run.seed=1") as submitted:
        assert submitted.wait(300) != 0
    assert "cannot resume: run.seed" in (tmp_path / "refused").read_text()
    with submit("temporary", "run.resume=false", "run.dir=null") as submitted:
        assert submitted.wait(300) != 0
    assert "Ray's temporary copy of the working folder" in (tmp_path / "temporary").read_text()
    with submit("second") as submitted:
        assert submitted.wait(600) == 0
    assert "Job 'second' succeeded" in (tmp_path / "second").read_text()

    assert [line["system/workers"] for line in metrics(url)[1:]][::7] == [3, 1]
    for ours, theirs in zip(results(metrics(url)), results(metrics(hallway)), strict=True):
        assert ours == pytest.approx(theirs, abs=1e-5)
    with RunFolder(url).store.reading("") as folder:
        files = sorted(path.relative_to(hallway) for path in hallway.glob("episodes/*"))
        assert sorted(path.relative_to(folder) for path in folder.glob("episodes/*")) == files
        for file in files:
            assert story(read_episodes(folder / file)[0]) == story(read_episodes(hallway / file)[0])
        assert any(folder.glob("wandb/offline-run-*/*.wandb"))
        written = [path for path in (*folder.rglob("*"), tmp_path / "first", tmp_path / "second") if path.is_file()]
        for secret in ("RAY_AUTH_TOKEN", "AWS_SECRET_ACCESS_KEY", "AWS_ACCESS_KEY_ID"):
            assert not [path for path in written if cluster.env[secret].encode() in path.read_bytes()]
