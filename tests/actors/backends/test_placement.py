"""Where each GPU recipe's actors go, on Ray nodes that only declare GPUs."""

import os
import shutil
import sys

import pytest
import ray
from ray._private.state import available_resources_per_node
from ray.cluster_utils import Cluster
from ray.util.placement_group import remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from actors.backends.ray import cluster
from actors.backends.ray.placement import on_card, scheduling_strategies
from actors.driver.preflight import require_compilers
from actors.workers import required_actors
from learner.footprint import gpu_layout
from t2spo_ray.config.loading import bundled, load_config
from t2spo_ray.errors import ConfigError
from tests.servers import until

CONFIGS = {name: config for name in bundled() if (config := load_config(name)).learner.gpus}
CLUSTERS = {"one node": [6], "two nodes": [3, 3], "two small nodes": [1, 1]}


def demands(config):
    return repr([config.run.shared_gpu, *((count, each.demand) for count, each in required_actors(config).values())])


class Placed:
    """It takes an actor's place, and starts much faster."""

    def __init__(self, *_):
        pass

    def devices(self):
        node = ray.get_runtime_context().get_node_id()
        return {(node, device) for device in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if device}


@pytest.fixture(scope="module", params=CLUSTERS)
def gpus(request):
    """The GPUs on each node of a cluster that is connected."""
    nodes = Cluster()
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        try:
            for count in CLUSTERS[request.param]:
                nodes.add_node(num_cpus=1, num_gpus=count, object_store_memory=80 << 20, include_dashboard=False)
            ray.init(nodes.address)
            yield CLUSTERS[request.param]
        finally:
            ray.shutdown()
            nodes.shutdown()


@pytest.mark.skipif(not shutil.which("gcc"), reason="this machine has no compiler")
def test_a_recipes_nodes_are_asked_for_their_compilers(gpus):
    assert require_compilers(CONFIGS["alfworld-1.5b"], print) == "found for the learner and the rollout actor"


def busy(node):
    """Another job's actor, which takes the node's CPU. Left to itself, Ray then prefers any other node."""
    here = NodeAffinitySchedulingStrategy(node, soft=False)
    actor = ray.remote(Placed).options(num_cpus=1, scheduling_strategy=here).remote()
    ray.get(actor.devices.remote(), timeout=120)
    until(lambda: not available_resources_per_node()[node].get("CPU"))
    return actor


def place(config):
    """Each actor's devices, by section. They start in the order in which a run starts them."""
    strategies, actors, devices = scheduling_strategies(config), [], {}
    ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])
    try:
        for section in ("estimator", "learner", "rollout"):
            count, needs = required_actors(config)[section]
            each = [on_card(strategies[section], config, card) for card in range(count)]
            new = [cluster.spawn(None, Placed, needs, scheduling_strategy=strategy) for strategy in each]
            actors += new
            devices[section] = ray.get([actor.devices.remote() for actor in new], timeout=120)
            if section == "estimator" and len(ray.nodes()) > 1:
                actors += [busy(node) for node, _ in devices[section][0]]
    finally:
        for actor in actors:
            ray.kill(actor)
        for strategy in {*strategies.values()}:
            if not isinstance(strategy, str):
                remove_placement_group(strategy.placement_group)
    return devices


@pytest.fixture(scope="module")
def placed(gpus):
    """The results of `place` on this cluster, which recipes with the same demands share."""
    return {}


@pytest.mark.parametrize("recipe", CONFIGS)
def test_each_actor_gets_the_devices_that_its_transfer_assumes(gpus, placed, recipe):
    config = CONFIGS[recipe]
    if config.learner.ranks > sum(gpus):
        with pytest.raises(ConfigError, match="needs 6 GPUs"):
            cluster.require_resources(required_actors(config))
        return
    cluster.require_resources(required_actors(config))
    found = placed[demands(config)] = placed.get(demands(config)) or place(config)
    (memory,), ranks = found["estimator"], found["learner"]
    assert {*map(len, found["rollout"] + ranks)} == {1}
    if config.transfer == "ipc":
        assert found["rollout"] == ranks and len(set().union(*ranks)) == config.learner.ranks
        assert memory == (ranks[0] if required_actors(config)["estimator"][1].gpus else set())
        return
    (engine,) = found["rollout"]
    assert config.transfer == "nccl"
    assert len(engine.union(*ranks)) == 1 + config.learner.ranks  # NCCL cannot join two ranks on one GPU
    assert not engine & memory  # vLLM takes most of its GPU
    assert (memory == ranks[0]) == (("learner", "estimator") in gpu_layout(config))  # as the memory estimate assumes
    nodes = {node for rank in ranks for node, _ in rank}
    assert len(nodes) == 1 + (config.learner.ranks > max(gpus))
