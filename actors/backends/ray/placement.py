"""Which nodes and GPUs a run's actors go to."""

from collections import Counter
from typing import Any

from ray.util.placement_group import placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from actors.backends.ray.cluster import require_resources
from actors.workers import required_actors
from t2spo_ray.config import Config, Resources


def scheduling_strategies(config: Config) -> dict[str, Any]:
    """Ray's `scheduling_strategy` for the actors of each config section."""
    needs = {section: each for section, (_, each) in required_actors(config).items()}
    if config.run.shared_gpu:  # left to itself, Ray may use several GPUs
        require_resources({"learner": (config.learner.ranks, Resources(gpus=1))})
        others = [_total(needs["rollout"], needs["learner"])] * (config.learner.ranks - 1)
        return dict.fromkeys(needs, _reserve([each | {"GPU": 1} for each in (_total(*needs.values()), *others)]))
    learner = needs["learner"]
    estimator = needs["estimator"]
    strategies: dict[str, Any] = {"rollout": "SPREAD", "estimator": "DEFAULT", "learner": "DEFAULT"}
    if config.learner.ranks > 1 and learner.demand:  # the ranks exchange weights, so they go on few nodes
        strategies["learner"] = _reserve([learner.demand] * config.learner.ranks)
    elif _share_a_gpu(learner, estimator):  # on two GPUs, they might leave no whole one for a rollout worker
        strategies["learner"] = strategies["estimator"] = _reserve([_total(learner, estimator)])
    return strategies


def on_card(strategy: Any, config: Config, card: int) -> Any:
    """With `run.shared_gpu`, a section's strategy for its actor on that GPU. Fractions alone could put two on one."""
    return PlacementGroupSchedulingStrategy(strategy.placement_group, card) if config.run.shared_gpu else strategy


def _share_a_gpu(one: Resources, other: Resources) -> bool:
    """Whether two actors' fractions fit on one GPU, and no custom resource ties them to different nodes."""
    kinds = sorted([one.resources.keys(), other.resources.keys()], key=len)
    return bool(one.gpus and other.gpus) and one.gpus + other.gpus <= 1 and kinds[0] <= kinds[1]


def _total(*needs: Resources) -> dict[str, float]:
    return dict(sum((Counter(each.demand) for each in needs), Counter()))


def _reserve(bundles: list[dict[str, float]]) -> PlacementGroupSchedulingStrategy:
    return PlacementGroupSchedulingStrategy(placement_group(bundles, strategy="PACK"))
