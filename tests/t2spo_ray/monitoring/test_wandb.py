import json
import socket
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import pyarrow.parquet as pq
import pytest

from t2spo_ray.monitoring.episode_table import sample_episodes
from t2spo_ray.runs.episode_file import step_table
from t2spo_ray.runs.folder import RunFolder
from tests.commands import environment, started, t2spo, wandb_history
from tests.helpers import episode
from tests.servers import until

pytestmark = pytest.mark.slow

KEY = "0123456789abcdef" * 2 + "01234567"
SCRIPT = """
import sys, time
from t2spo_ray.config.loading import load_config
from t2spo_ray.runs.folder import RunFolder
from t2spo_ray.monitoring.wandb_log import WandbLog, wandb_mode

config = load_config()
with WandbLog(config, RunFolder(sys.argv[1]), wandb_mode(config.wandb), "abc", print) as log:
    for round in range(3):
        log.log({"round": round})
    print("trained")
"""
IMPATIENT = """
import wandb

def init(plain=wandb.init, **settings):
    if settings["mode"] == "online":
        settings["settings"].init_timeout = 3  # an offline start keeps its limit, which a busy machine needs
    return plain(**settings)

wandb.init = init
"""


def test_training_does_not_wait_for_a_wandb_that_is_down_and_no_key_is_stored(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        env = environment(WANDB_API_KEY=KEY, WANDB_BASE_URL=f"http://127.0.0.1:{silent.getsockname()[1]}")
        result = subprocess.run(
            [sys.executable, "-c", IMPATIENT + SCRIPT, tmp_path], env=env, capture_output=True, timeout=200
        )
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith(b"trained\nwandb is logging offline")
    assert [line["round"] for line in wandb_history(tmp_path)] == [0, 1, 2]
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert KEY.encode() not in stored + result.stdout + result.stderr


def test_nothing_is_lost_when_wandbs_own_process_is_ended(tmp_path):
    """As `ray job stop` does."""
    ending = """
    while not (children := __import__("psutil").Process().children()) or not log._lines.empty():
        time.sleep(0.05)
    children[0].terminate()
    children[0].wait()
    log.log({"round": 3})
"""
    command = [sys.executable, "-c", SCRIPT + ending, tmp_path]
    result = subprocess.run(command, env=environment(), capture_output=True, timeout=200)
    assert (result.returncode, result.stdout, b"Traceback" in result.stderr) == (0, b"trained\n", False)
    assert [line["round"] for line in wandb_history(tmp_path)] == [0, 1, 2, 3]


def test_the_dashboard_is_sent_to_the_server_as_a_workspace():
    """The real client, and a server of ours that answers just enough."""
    saved = []

    class Server(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            asked = json.loads(body) if self.path == "/graphql" else {"query": ""}
            if "upsertView" in asked["query"]:
                saved.append(asked["variables"])
            view = {"view": {"id": "1", "name": "nw-abc-v"}, "inserted": True}
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"data": {"upsertView": view, "viewer": {"id": "1", "entity": "me"}}}).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Server) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        result = t2spo("dashboard", WANDB_API_KEY=KEY, WANDB_BASE_URL=f"http://127.0.0.1:{server.server_port}")
        server.shutdown()
    assert result.stdout.endswith("/me/t2spo?nw=abc\n"), result.stderr
    sections = json.loads(saved[0]["spec"])["section"]["panelBankConfig"]["sections"]
    assert [each["name"] for each in sections] == ["Outcome", "Credit", "Estimator", "Policy", "System", "Episodes"]
    assert "no key. Set WANDB_API_KEY" in t2spo("dashboard").stderr


def test_an_offline_resume_logs_no_round_twice(tmp_path):
    for script in (SCRIPT, SCRIPT.replace("range(3)", "range(1, 5)")):
        subprocess.run([sys.executable, "-c", script, tmp_path], env=environment(), check=True, timeout=200)
    assert [line["round"] for line in wandb_history(tmp_path)] == [3, 4]


def test_an_offline_table_is_whole_in_the_run_folder(tmp_path):
    for round in range(3):
        pq.write_table(sample_episodes(step_table([episode(1, group=round)]), 1), tmp_path / f"steps-{round}")
    script = "import pyarrow.parquet as pq" + SCRIPT
    script = script.replace('{"round": round}', '{"round": round}, pq.read_table(f"{sys.argv[1]}/../steps-{round}")')
    (tmp_path / "run").mkdir()
    env = environment(WANDB_DATA_DIR=str(elsewhere := tmp_path / "elsewhere"))
    subprocess.run([sys.executable, "-c", script, tmp_path / "run"], env=env, check=True, timeout=200)
    (logged,) = tmp_path.glob("run/wandb/offline-run-*")
    tables = [logged / "files" / line["episodes/path"] for line in wandb_history(tmp_path / "run")]
    assert [json.loads(table.read_bytes())["data"][0][0] for table in tables] == ["task 0", "task 1", "task 2"]
    assert not any(map(Path.is_symlink, tables))
    assert not [path for path in elsewhere.rglob("*") if path.is_file()]


def test_an_offline_log_reaches_s3_with_each_checkpoint_and_not_only_at_the_end(s3, tmp_path):
    url = f"{s3}/killed-after-a-checkpoint"
    script = SCRIPT.replace('{"round": round}', '{"round": round} | ({"time/checkpoint": 1} if round == 1 else {})')
    script += "    time.sleep(600)"

    def uploaded():
        with RunFolder(url).store.reading("") as folder:
            is_there = (folder / "wandb/last-round").exists() and any(folder.glob("wandb/offline-run-*/*.wandb"))
            return is_there and wandb_history(folder)

    with started([sys.executable, "-c", script, url], tmp_path / "log", env=environment()):
        assert [line["round"] for line in until(uploaded)] == [0, 1]
