"""Connects to Ray, checks that it can ever give what a run asks for, and starts actors on it."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import ray

from actors.backends.ray import internals
from actors.backends.stopping import signals_blocked
from actors.workers import Job
from actors.workers.handles import A, Handle, R
from t2spo_ray.config import Resources
from t2spo_ray.config.base import packed_on_gpus
from t2spo_ray.errors import ConfigError, T2spoError

OPTIONS = {
    "logging_level": logging.WARNING,
    "runtime_env": {"worker_process_setup_hook": "t2spo_ray.packages.prepare_worker"},
}
"""Ray puts the working folder first on a worker's path, where a user's `envs` would hide ours."""


@contextmanager
def connect() -> Iterator[None]:
    """A context in the cluster that `RAY_ADDRESS` names, as under `ray job submit`, or else in a private Ray."""
    address = os.environ.get("RAY_ADDRESS") or "local"
    if address == "local":
        with internals.loopback_only(), signals_blocked():
            ray.init(address="local", include_dashboard=False, **OPTIONS)
    elif address.startswith(("http://", "https://")):
        raise ConfigError(
            f"RAY_ADDRESS={address} is a dashboard, which takes jobs. Submit this one: "
            "ray job submit --working-dir . -- python -m t2spo_ray train ..., or unset RAY_ADDRESS to run it here"
        )
    else:
        try:
            ray.init(**OPTIONS)
        except ConnectionError as error:
            raise ConfigError(f"RAY_ADDRESS={address}: {error}\nStart that cluster, or unset RAY_ADDRESS") from error
    try:
        yield
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, T2spoError):
            raise error.cause from None
        raise
    finally:
        ray.shutdown()


def require_resources(actors: Mapping[str, tuple[int, Resources]]) -> None:
    """Refuse actors that Ray would wait on for ever. They are given as `required_actors` returns them."""
    if internals.has_autoscaler():
        return
    present = ray.cluster_resources()
    for kind in sorted({kind for _, each in actors.values() for kind in each.demand}, reverse=True):
        key, plural = {"GPU": ("gpus", "GPUs"), "CPU": ("cpus", "CPUs")}.get(kind, (f"resources.{kind}", f"of {kind}"))
        asks = {section: (count, each.demand[kind]) for section, (count, each) in actors.items() if kind in each.demand}
        shares = [share for count, share in asks.values() for _ in range(count)]
        needed = _whole_devices(shares) if kind == "GPU" else sum(shares)
        asked = ", ".join(f"{count} x {name}.{key}={share:g}" for name, (count, share) in asks.items())
        most = present.get(kind, 0)
        if needed > most + 1e-9:
            raise ConfigError(
                f"this run needs {needed:g} {plural} ({asked}), but the cluster can have at most {most:g}. "
                "Lower those keys, rollout.workers or learner.ranks, or use a larger cluster"
            )
        largest = max(node["Resources"].get(kind, 0) for node in ray.nodes() if node["Alive"])
        if max(shares) > largest:
            raise ConfigError(f"an actor must fit on one node ({asked}), and none has more than {largest:g} {plural}")


def on_a_node(function: Callable[[], R], needs: Resources, say: Callable[[str], None]) -> R:
    """The function's result on a node, and a GPU, that an actor with these needs could get."""
    task = ray.remote(lambda: function())  # Ray takes no other callable, such as a `partial`
    asking = task.options(num_cpus=0, num_gpus=min(needs.gpus, 1), resources=needs.resources).remote()
    while not ray.wait([asking], timeout=60)[0]:
        say(f"waiting for a node with {needs.demand} free. `ray status` shows what is in use")
    return ray.get(asking)


def threads(needs: Resources, peers: int = 1) -> int:
    """An actor's torch threads. Rollout, scoring and the update take turns, so only its peers share its cores."""
    cores = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
    return needs.threads or int(needs.cpus) or max(1, min(max(cores), sum(cores) // peers))


def spawn(job: Job, kind: type[A], needs: Resources, peers: int = 1, **options: object) -> Handle[A]:
    """A new actor that reserves `needs`. It shares its machine's cores with `peers` of its kind."""
    reserved = {"num_cpus": needs.cpus, "num_gpus": needs.gpus, "resources": needs.resources}
    return ray.remote(kind).options(**reserved, **options).remote(job, needs, threads(needs, peers))


def _whole_devices(shares: list[float]) -> int:
    """The GPUs that these shares take up, since a fraction cannot straddle two."""
    fractions = packed_on_gpus(("", share) for share in shares if share < 1)
    return len(fractions) + int(sum(share for share in shares if share >= 1))
