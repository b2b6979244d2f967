"""The learner's memory, by arithmetic."""

from dataclasses import dataclass
from typing import Any

from learner.activations import can_recompute_gates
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
    gathered: float = 0.0
    """What a rank needs besides, to keep whole weights and whole gradients through a mini-batch."""

    @classmethod
    def of(cls, parameters: int, shape: Any, config: Config, *, has_critic: bool | None = None) -> "Footprint":
        """The footprint of a model with this many parameters. `shape` is its transformers config."""
        has_critic = algorithm_needs(config).critic if has_critic is None else has_critic
        learner, width = config.learner, 2 if config.model.dtype == "bfloat16" else 4
        trained = 4 if learner.lora.rank else 16  # float32 weights, gradients and AdamW's two moments
        reference = width * (config.algorithm.kl > 0 and not learner.lora.rank)
        working = 2 * (width == 2 and learner.ranks == 1 and not learner.lora.rank)
        state = parameters * ((trained + working) * (1 + has_critic) + reference) / learner.ranks
        gathered = parameters * (width + 4 * (not learner.lora.rank)) * (learner.ranks > 1)
        tokens = max(learner.microbatch_tokens, config.rollout.max_prompt_tokens + config.rollout.max_reply_tokens)
        hidden, layers = shape.hidden_size, shape.num_hidden_layers
        inner = getattr(shape, "intermediate_size", None) or 4 * hidden
        block = tokens * (16 * hidden + width * (12 * hidden + 4 * inner))  # the norms work in float32
        casts = parameters * 2 * (width == 2 and not working)  # copies of the weights, by autocast or by FSDP2
        recomputed = layers * tokens * 4 * hidden + block + casts / layers + LOGITS
        gates = tokens * width * 2 * inner * can_recompute_gates(shape, config)  # only one block's at a time
        return cls(state, layers * (block - gates) + gates + casts + LOGITS, recomputed, gathered)
