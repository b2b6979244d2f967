"""Engines turn prompt tokens into sampled tokens."""

from collections.abc import Collection
from pathlib import Path

from actors.rollout.engines.protocol import Engine, Request, UpdatableEngine, WeightReceiver
from t2spo_ray.config import Config

__all__ = ["Engine", "Request", "UpdatableEngine", "WeightReceiver", "make_engine"]


def make_engine(folder: Path, stop_ids: Collection[int], config: Config, *, blank: bool = False) -> UpdatableEngine:
    """The engine that `rollout.engine` selects, for the model in `folder`.

    A `blank` one starts with random weights, so that a transfer which leaves any tensor out cannot go unseen.
    """
    if config.rollout.engine == "vllm":
        from actors.rollout.engines.vllm_engine import VllmEngine

        return VllmEngine(folder, stop_ids, config, blank=blank)
    from actors.rollout.engines.transformers_engine import TransformersEngine

    return TransformersEngine(folder, stop_ids, config, blank=blank)
