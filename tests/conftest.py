import json
import os

import pytest
from hypothesis import settings

import actors  # noqa: F401  (turns telemetry off before any library is imported)

os.environ.pop("RAY_ADDRESS", None)  # the tests start Rays of their own
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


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


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """For `--dist loadgroup`: tests that start Ray or wandb go one at a time, beside the other tests."""
    for item in items:
        starts_ray = item.path.parent.name == "driver" or item.path.name in (
            "test_broken_push.py",
            "test_placement.py",
            "test_pool.py",
            "test_ray.py",
            "test_verl_credit.py",
            "test_wandb.py",
        )
        item.add_marker(pytest.mark.xdist_group("runs" if starts_ray else "parts"))
        if starts_ray:
            item.add_marker(pytest.mark.slow)


def pytest_runtest_setup(item):
    for mark in item.iter_markers("gpus"):
        import torch

        if (present := torch.cuda.device_count()) < mark.args[0]:
            pytest.skip(f"needs {mark.args[0]} GPUs, and there are {present}")
