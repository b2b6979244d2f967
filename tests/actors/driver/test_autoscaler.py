"""A run on Ray's own autoscaler, with its provider of local nodes."""

import json
import secrets
import sys
import tempfile
from pathlib import Path

from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID as HEAD
from ray.autoscaler._private.fake_multi_node.node_provider import FakeMultiNodeProvider as Local

from tests.commands import environment, metrics, started, t2spo
from tests.helpers import SMALL
from tests.servers import free_ports, until


def test_a_run_waits_for_the_autoscaler_to_add_its_first_rollout_node(policy, tmp_path):
    gcs, api, agent = free_ports(3)
    worker = {
        "resources": {"CPU": 1, "seat": 1, "object_store_memory": 200_000_000},
        "min_workers": 0,
        "max_workers": 1,
    }
    types = {"ray.head.default": {"resources": {"CPU": 1}, "max_workers": 0}, "worker": worker}
    # Named as an external provider, since Ray's wheel lacks the file of defaults that its own name would need.
    provider = {"type": "external", "module": f"{Local.__module__}.{Local.__name__}"}
    provider |= {"use_node_id_as_ip": True, "disable_node_updaters": True}
    provider |= {
        "disable_launch_config_check": True,
        "launch_multiple": True,
        "head_node_id": HEAD,
        "gcs_address": f"127.0.0.1:{gcs}",
    }
    cluster = {"cluster_name": "test", "max_workers": 1, "provider": provider, "head_node_type": "ray.head.default"}
    cluster["available_node_types"] = {name: each | {"node_config": {}} for name, each in types.items()}
    cluster |= {
        "auth": {},
        "file_mounts": {},
        "cluster_synced_files": [],
        "idle_timeout_minutes": 9,
        "upscaling_speed": 1,
    }
    cluster |= {f"{kind}_commands": [] for kind in ("initialization", "setup", "head_setup", "worker_setup")}
    cluster |= {"head_start_ray_commands": [], "worker_start_ray_commands": []}
    (tmp_path / "cluster.yaml").write_text(json.dumps(cluster))
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")  # or the head node queries cloud metadata

    shared = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    env = environment(HOME=str(tmp_path), RAY_USAGE_STATS_ENABLED="0", PYTHONUNBUFFERED="1", **shared)
    env |= {"RAY_FAKE_CLUSTER": "1", "RAY_enable_autoscaler_v2": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1"}
    env |= {"RAY_CLOUD_INSTANCE_ID": HEAD, "RAY_OVERRIDE_NODE_ID_FOR_TESTING": HEAD}
    command = [Path(sys.executable).with_name("ray"), "start", "--head", "--block", "--num-cpus=1", f"--port={gcs}"]
    command += [f"--dashboard-port={api}", f"--dashboard-agent-listen-port={agent}", "--object-store-memory=200000000"]
    command += ["--min-worker-port=0", "--max-worker-port=0", f"--autoscaling-config={tmp_path}/cluster.yaml"]
    with (
        tempfile.TemporaryDirectory() as sockets,
        started([*command, f"--temp-dir={sockets}"], log := tmp_path / "head.log", env=env) as head,
    ):
        until(lambda: "runtime started" in log.read_text() or head.poll() is not None)
        options = [f"model.name={policy}", "warmstart.steps=0", "algorithm.name=grpo", "run.rounds=1", "eval.every=0"]
        options += ["rollout.resources.seat=1", "wandb.mode=disabled", f"run.dir={tmp_path}/run"]
        result = t2spo(
            "train", *SMALL, *options, under=["timeout", "-k9", "400"], RAY_ADDRESS=f"127.0.0.1:{gcs}", **shared
        )
        assert result.returncode == 0, (
            result.stderr + Path(sockets, "session_latest/logs/monitor.log").read_text()[-3000:]
        )
    assert metrics(tmp_path / "run")[-1]["system/workers"] == 1
