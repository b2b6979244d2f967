import json
import os
from pathlib import Path

import pytest
from hypothesis import settings

import actors  # noqa: F401  (turns telemetry off before any library is imported)
import tests.startup.sitecustomize  # noqa: F401

os.environ.pop("RAY_ADDRESS", None)  # the tests start Rays of their own
os.environ["OMP_NUM_THREADS"] = "1"  # tiny models gain nothing from more, and round alike on every machine
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")

TESTS = Path(__file__).parent
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(TESTS / "startup")]))
WITH_RAY = (
    "actors/driver/test_agents.py",
    "actors/driver/test_autoscaler.py",
    "actors/driver/test_cluster.py",
    "actors/driver/test_environments.py",
    "actors/driver/test_gpus.py",
    "actors/driver/test_train.py",
    "actors/backends/test_broken_push.py",
    "actors/backends/test_placement.py",
    "actors/backends/test_pool.py",
    "actors/backends/test_ray.py",
    "examples/test_verl_credit.py",
)
"""The files that start Ray. They are one group, so that only one Ray runs at a time."""
LONG = (
    "learner/test_compiling.py",
    "t2spo_ray/method/test_traps.py",
    "actors/backends/test_mishaps.py",
    "actors/backends/test_local.py",
    "actors/rollout/test_engines.py",
    "learner/test_families.py",
    "test_workflow.py",
    "test_docs.py",
    "t2spo_ray/monitoring/test_wandb.py",
    "actors/driver/test_sweep.py",
    "actors/rollout/test_hosts.py",
)
"""The other files that take longest. They start early, so that no process ends long after the others."""


@pytest.fixture(scope="session")
def policy(tmp_path_factory):
    """A tiny policy that wins some small games. Like Qwen's, its generation config asks for top-p and penalties."""
    from tests.helpers import small, warm

    folder = tmp_path_factory.mktemp("policy") / "tiny"
    warm(small(), folder)
    file = folder / "generation_config.json"
    habits = {"do_sample": True, "top_p": 0.5, "top_k": 2, "temperature": 0.3, "repetition_penalty": 1.5}
    file.write_text(json.dumps(json.loads(file.read_text()) | habits))
    return folder


@pytest.fixture(scope="session")
def played(policy):
    """A round of real episodes from that policy, with wins and losses."""
    from tests.helpers import play, small

    episodes = play(policy, small("rollout.tasks=6"))
    assert {episode.success for episode in episodes} == {True, False}
    return episodes


@pytest.fixture(scope="session", autouse=True)
def private_data_home(tmp_path_factory):
    """No test reads or writes the user's own data folders."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("T2SPO_DATA", str(tmp_path_factory.mktemp("data-home")))
        patch.delenv("ALFWORLD_DATA", raising=False)
        yield


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    """The URL of a bucket on a MinIO of our own, with the AWS_* variables set for it."""
    from tests.servers import minio

    with minio(tmp_path_factory.mktemp("minio")) as variables, pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        import boto3

        boto3.client("s3").create_bucket(Bucket="runs")
        yield "s3://runs"


def file_of(item):
    return item.path.relative_to(TESTS).as_posix()


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_collection_modifyitems(items):
    """For `--dist loadgroup`: the tests that start Ray are the first group, and every other file is a group."""
    for item in items:
        starts_ray = file_of(item) in WITH_RAY
        item.add_marker(pytest.mark.xdist_group("ray" if starts_ray else file_of(item).removesuffix(".py")))
        if starts_ray:
            item.add_marker(pytest.mark.slow)
    yield
    if "PYTEST_XDIST_WORKER" in os.environ:
        order = {file: at for at, file in enumerate([*WITH_RAY, *LONG])}
        items.sort(key=lambda item: order.get(file_of(item), len(order)))


def pytest_runtest_setup(item):
    if "PYTEST_XDIST_WORKER" in os.environ and file_of(item) not in WITH_RAY:
        os.nice(max(0, 4 - os.nice(0)))  # the group with Ray takes longest, so the others make way for it
    for mark in item.iter_markers("gpus"):
        import torch

        if (present := torch.cuda.device_count()) < mark.args[0]:
            pytest.skip(f"needs {mark.args[0]} GPUs, and there are {present}")
