"""Every use of Ray's private parts. Ray has no public way to do these things.

A release of Ray that moves one of them gets an error that names it.
"""

import json
import os
import pkgutil
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray

from actors.backends.stopping import SIGNALS
from t2spo_ray.errors import T2spoError

STOP_SECONDS = "3600"
CLUSTERS_VARIABLE = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"


@contextmanager
def loopback_only() -> Iterator[None]:
    """A context in which `ray.init` listens on loopback alone, and asks no host where it is.

    With clusters turned off, Ray takes 127.0.0.1 as its address, and does not dial a public DNS server to find
    one. Its API server queries cloud metadata addresses even with no dashboard and no usage statistics.
    """
    before = os.environ.get(CLUSTERS_VARIABLE)
    with (
        _replaced("ray._private.ray_constants", "ENABLE_RAY_CLUSTER", False),
        _replaced("ray._private.node.Node", "start_api_server", lambda *_, **__: None),
    ):
        os.environ[CLUSTERS_VARIABLE] = "0"  # for the processes that Ray starts
        try:
            yield
        finally:
            del os.environ[CLUSTERS_VARIABLE]
            os.environ.update({} if before is None else {CLUSTERS_VARIABLE: before})


def has_autoscaler() -> bool:
    """Whether the cluster may grow. An autoscaler gives the nodes that it manages an instance id, the head included.

    Its limits are known only to itself.
    """
    client = _private("ray._raylet.GcsClient")(ray.get_runtime_context().gcs_address)
    state = _private("ray.autoscaler.v2.sdk.get_cluster_resource_state")(client)
    return any(node.instance_id for node in state.node_states)


def ask_for_time_to_stop() -> None:
    """Under `ray job submit`, make `ray job stop` wait for a checkpoint. By default it waits 3 seconds.

    The job's supervisor reads a variable when the time comes, so that can still be set there.
    """
    job = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")).get("metadata", {}).get("job_submission_id")
    if job:
        name = _private("ray.dashboard.modules.job.common.JOB_ACTOR_NAME_TEMPLATE").format(job_id=job)
        namespace = _private("ray.dashboard.modules.job.common.SUPERVISOR_ACTOR_RAY_NAMESPACE")
        supervisor = ray.get_actor(name, namespace=namespace)
        ray.get(
            supervisor.__ray_call__.remote(lambda _: os.environ.setdefault("RAY_JOB_STOP_WAIT_TIME_S", STOP_SECONDS))
        )


def outlive_stop_signals() -> None:
    """Let this worker live through a scheduler's signal, since the driver needs it for the checkpoint.

    The programs that it starts can still be ended, as they would not be if the signals were blocked or ignored.
    """
    _private("ray._private.utils.set_sigterm_handler")
    _private("ray._private.utils").set_sigterm_handler = lambda _: None  # the worker's loop would set one that exits
    numbers = {*SIGNALS} - {signal.SIGINT}  # which Ray itself blocks, and cancels calls with
    for number in numbers:
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)


def _private(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise T2spoError(
            f"Ray {ray.__version__} has no {name}, which t2spo-ray relies on. Install ray 2.61, or set run.ray=false"
        ) from error


@contextmanager
def _replaced(owner: str, attribute: str, value: object) -> Iterator[None]:
    original = _private(f"{owner}.{attribute}")
    setattr(_private(owner), attribute, value)
    try:
        yield
    finally:
        setattr(_private(owner), attribute, original)
