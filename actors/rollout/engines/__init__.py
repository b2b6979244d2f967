"""Engines turn prompt tokens into sampled tokens."""

from collections.abc import Collection
from pathlib import Path

from actors.rollout.engines.protocol import Engine, Request, UpdatableEngine, WeightReceiver
from t2spo_ray.config import Config

__all__ = ["Engine", "Request", "UpdatableEngine", "WeightReceiver", "make_engine"]


def make_engine(folder: Path, stop_ids: Collection[int], config: Config) -> UpdatableEngine:
    """The engine that `rollout.engine` selects, with the model in `folder`."""
    if config.rollout.engine == "vllm":
        from actors.rollout.engines.vllm_engine import VllmEngine

        return VllmEngine(folder, stop_ids, config)
    from actors.rollout.engines.transformers_engine import TransformersEngine

    return TransformersEngine(folder, stop_ids, config)
