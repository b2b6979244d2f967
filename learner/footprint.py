"""The learner's memory, by arithmetic."""

from dataclasses import dataclass
from typing import Any

from t2spo_ray.config import Config
from t2spo_ray.method.registry import algorithm_needs

LOGITS = 4 * 4 << 26
"""One chunk of logits in float32, and three arrays of its size."""


@dataclass(frozen=True)
class Footprint:
    """The bytes that each learner rank needs."""

    state: float
    activations: float
    recomputed: float
    """The activations, if they are recomputed."""

    @classmethod
    def of(cls, parameters: int, shape: Any, config: Config, *, has_critic: bool | None = None) -> "Footprint":
        """The footprint of a model with this many parameters. `shape` is its transformers config."""
        has_critic = algorithm_needs(config).critic if has_critic is None else has_critic
        learner, width = config.learner, 2 if config.model.dtype == "bfloat16" else 4
        trained = 4 if learner.lora.rank else 16  # float32 weights, gradients and AdamW's two moments
        reference = 4 * (config.algorithm.kl > 0 and not learner.lora.rank)
        state = parameters * (trained * (1 + has_critic) + reference) / learner.ranks
        tokens = max(learner.microbatch_tokens, config.rollout.max_prompt_tokens + config.rollout.max_reply_tokens)
        hidden, layers = shape.hidden_size, shape.num_hidden_layers
        inner = getattr(shape, "intermediate_size", None) or 4 * hidden
        block = tokens * (16 * hidden + width * (12 * hidden + 4 * inner))  # the norms work in float32
        casts = parameters * 2 * (width == 2)  # autocast's copies of the weights
        return cls(
            state, layers * block + casts + LOGITS, layers * tokens * 4 * hidden + block + casts / layers + LOGITS
        )
