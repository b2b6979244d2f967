"""GPU memory, by arithmetic: the learner's, and that of the actors which may share its card."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from transformers.cache_utils import get_layer_types_and_kwargs

from learner.activations import can_recompute_gates
from learner.logprobs import LOGITS_AT_ONCE, can_fuse_head
from learner.teacher import meta_teacher
from t2spo_ray.config import Config
from t2spo_ray.config.base import packed_on_gpus
from t2spo_ray.modeling.packing import can_pack
from t2spo_ray.types import Needs

PROCESS = 1e9
"""An allowance for each process's CUDA context, library workspaces and transfer buffers."""
SLEEPING_VLLM = 2e9
"""An allowance for what a sleeping engine keeps: its context and its CUDA graphs."""
VLLM_WORKSPACE = 2e9
"""An allowance for what vLLM needs beside weights and KV cache: its context, graphs and one step's activations."""
USABLE_MEMORY = 0.8
"""The share of a GPU that the learner plans with. The rest is for fragmentation, and for errors in this arithmetic."""


@dataclass(frozen=True)
class Footprint:
    """The bytes that each learner rank needs."""

    state: float
    """The weights, gradients and optimizer, with the weights of the reference and the teacher."""
    gradients: float
    """The part of `state` that is freed between updates."""
    activations: float
    recomputed: float
    """The activations with gradient checkpointing."""
    gathered: float
    """The extra bytes without resharding, when a rank keeps the full weights and gradients through a mini-batch."""
    any_pass: float
    """The part of `activations` that does not grow with a pass's tokens."""
    per_token: float
    """The most that a token adds to that."""

    @classmethod
    def of(cls, parameters: int, shape: Any, config: Config, needs: Needs) -> "Footprint":
        """The footprint of a model with this many parameters. `shape` is its transformers config."""
        learner = config.learner
        width = weight_bytes(config)
        full = not learner.lora.rank
        models = 1 + needs.critic
        trained = 16 if full else 4  # float32 weights, gradients and AdamW's two moments
        reference = width * (reads_reference(needs) and full)
        working = 2 * (width == 2 and learner.ranks == 1 and full)
        state = parameters * ((trained + working) * models + reference) / learner.ranks
        gradients = parameters * 4 * full * models / learner.ranks
        gathered = parameters * (width + 4 * full) * (learner.ranks > 1)

        tokens, block, logits = _one_pass(shape, config)
        hidden = shape.hidden_size
        layers = shape.num_hidden_layers
        inner = _mlp_width(shape)
        casts = parameters * 2 * (width == 2 and not working)  # copies of the weights, by autocast or by FSDP2
        gates = tokens * width * 2 * inner * can_recompute_gates(shape, config)  # only one block's at a time
        kept = layers * (block - gates) + gates
        activations = kept + casts + logits
        recomputed = layers * tokens * 4 * hidden + block + casts / layers + logits
        teacher, teachers_pass = _teacher_bytes(config)
        activations, recomputed = max(activations, teachers_pass), max(recomputed, teachers_pass)
        fused = can_fuse_head(shape)
        per_token = kept / tokens + (0 if fused else 16 * shape.vocab_size)
        return cls(state + teacher, gradients, activations, recomputed, gathered, casts + logits * fused, per_token)

    def savings(self, config: Config, room: float) -> tuple[bool, bool]:
        """Whether to recompute activations, and whether to reshard weights: as configured, or else to fit in `room`."""
        recompute = config.learner.recompute
        reshard = config.learner.reshard
        if recompute is None:
            recompute = self.peak(recompute=False, reshard=True) > room
        if reshard is None:
            reshard = self.peak(recompute=recompute, reshard=False) > room
        return recompute, reshard

    def tokens_kept(self, config: Config, room: float) -> float:
        """The most tokens in a pass that keeps its activations. A larger pass recomputes them."""
        recompute, reshard = self.savings(config, room)
        if not recompute:
            return math.inf
        fitting = (room - self.state - self.any_pass - (0 if reshard else self.gathered)) // self.per_token
        return 0 if config.learner.recompute or fitting < config.learner.microbatch_tokens else fitting

    def peak(self, *, recompute: bool, reshard: bool) -> float:
        """The most that an update holds at once."""
        return self.state + (self.recomputed if recompute else self.activations) + (0 if reshard else self.gathered)


def reads_reference(needs: Needs) -> bool:
    """Whether the learner must keep the starting policy: for the KL term, or for its hidden states."""
    return "reference" in needs.readings or "hidden" in needs.readings


def learner_room(parameters: int, shape: Any, config: Config, card: float) -> float:
    """The bytes that the learner may plan with on a GPU of `card` bytes, beside the actors that share it."""
    asleep = config.run.shared_gpu and config.rollout.engine == "vllm"
    engine = SLEEPING_VLLM if asleep else engine_bytes(parameters, shape, config, card)
    needs = {"learner": 0, "estimator": estimator_bytes(config), "rollout": engine}
    beside = (sum(map(needs.__getitem__, actors)) for actors in gpu_layout(config) if "learner" in actors)
    return USABLE_MEMORY * card - max(beside, default=0)


def gpu_layout(config: Config) -> list[tuple[str, ...]]:
    """For each distinct kind of GPU in the run, the config sections of the actors on it. Ray packs fractions."""
    counts = {"learner": 1, "estimator": 1, "rollout": 1 if config.run.shared_gpu else config.rollout.worker_range[1]}
    shares = {name: getattr(config, name).gpus for name in counts}
    actors = [name for name, count in counts.items() if shares[name] for _ in range(count)]
    if config.run.shared_gpu or not config.run.ray:
        return [tuple(actors)] if actors else []
    return [*dict.fromkeys(map(tuple, packed_on_gpus((name, shares[name]) for name in actors)))]


def estimator_bytes(config: Config) -> float:
    """What the estimator needs once its history is full. TabPFN is taken to have the shape of v2."""
    estimator = config.estimator
    models = PROCESS + 0.5e9  # the weights of the encoder and the regressor, and the encoder's batches
    if estimator.name in ("ridge", "trees", "knn"):
        return models
    columns = estimator.svd_dims + 2
    # Each member of the ensemble caches a key and a value of 32 floats, in 12 layers, for about every cell.
    cache = (estimator.ensemble or 8) * estimator.capacity * columns * 2 * 32 * 4 * 12
    return models + cache + 14_000 * columns * max(estimator.capacity, 2048)  # one member's activations


def engine_bytes(parameters: int, shape: Any, config: Config, card: float) -> float:
    """What an engine that is awake takes of a GPU of `card` bytes."""
    if config.rollout.engine == "vllm":
        return config.rollout.gpu_memory_share * card
    sequences = 2 * config.rollout.concurrency  # those in play, and as many in the prefix cache
    return PROCESS + parameters * weight_bytes(config) + sequences * sequence_bytes(shape, config)


def kv_cache_bytes(parameters: int, config: Config, card: float) -> float:
    """What vLLM's share of a GPU of `card` bytes leaves for its KV cache."""
    weights = parameters * weight_bytes(config) / max(1, int(config.rollout.gpus))
    return config.rollout.gpu_memory_share * card - weights - VLLM_WORKSPACE


def sequence_bytes(shape: Any, config: Config) -> float:
    """The KV cache of one longest prompt and reply, as if no layer had a sliding window."""
    layers = sum(kind != "linear_attention" for kind in get_layer_types_and_kwargs(shape)[0])
    if not layers:
        return 0
    heads = getattr(shape, "num_key_value_heads", None) or shape.num_attention_heads
    head_width = getattr(shape, "head_dim", None) or shape.hidden_size // shape.num_attention_heads
    tokens = config.rollout.prompt_tokens + config.rollout.max_reply_tokens
    return tokens * layers * 2 * heads * head_width * weight_bytes(config)


def weight_bytes(config: Config) -> int:
    """The size of one number in `model.dtype`."""
    return 2 if config.model.dtype == "bfloat16" else 4


def _one_pass(shape: Any, config: Config) -> tuple[int, float, float]:
    """The most tokens in a pass, the bytes of one block's activations for them, and those of their logits."""
    longest = config.rollout.prompt_tokens + config.rollout.max_reply_tokens
    tokens = max(config.learner.microbatch_tokens, longest)
    hidden = shape.hidden_size
    block = tokens * (16 * hidden + weight_bytes(config) * (12 * hidden + 4 * _mlp_width(shape)))  # norms in float32
    block += tokens * (_recurrent_bytes(shape) + longest * _score_bytes(shape, config))
    replies = tokens * config.rollout.max_reply_tokens / longest
    logits = 16 * (LOGITS_AT_ONCE if can_fuse_head(shape) else replies * shape.vocab_size)  # four float32 arrays
    return tokens, block, logits


def _teacher_bytes(config: Config) -> tuple[float, float]:
    """A rank's share of the teacher's weights, and what its pass holds beside them. It keeps no block's activations."""
    if not config.teacher.name:
        return 0, 0
    teacher = meta_teacher(config.teacher, trust=config.model.trust_remote_code)
    shape = teacher.config.get_text_config()
    weights = teacher.num_parameters() * weight_bytes(config)
    embeddings = 2 * shape.vocab_size * shape.hidden_size * weight_bytes(config)
    gathered = embeddings + 2 * weights / shape.num_hidden_layers  # FSDP2 fetches the next block ahead
    _, block, logits = _one_pass(shape, config)
    return weights / config.learner.ranks, block + logits + gathered * (config.learner.ranks > 1)


def _mlp_width(shape: Any) -> int:
    """The inner width of the MLP that one token passes through, or of all its experts together."""
    inner = getattr(shape, "moe_intermediate_size", None) or getattr(shape, "intermediate_size", None)
    inner = inner or 4 * shape.hidden_size
    experts = getattr(shape, "num_experts_per_tok", None)
    return experts * (inner + shape.hidden_size // 2) if experts else inner  # each gets a copy of its input


def _score_bytes(shape: Any, config: Config) -> int:
    """What a layer keeps for each pair of tokens. That is 0 unless its attention builds the whole score matrix."""
    heads = getattr(shape, "num_attention_heads", 0)
    if getattr(shape, "attn_logit_softcapping", None):  # eager attention keeps the capped scores and the weights
        return heads * 8
    is_grouped = (getattr(shape, "num_key_value_heads", None) or heads) < heads
    has_fused_kernel = weight_bytes(config) == 2 or not is_grouped or torch.__version__ >= "2.14"
    return 0 if has_fused_kernel or (config.model.packing and can_pack(shape)) else heads * 4


def _recurrent_bytes(shape: Any) -> float:
    """What gated delta layers keep for a token beyond what attention does, as a mean over all layers."""
    if not hasattr(shape, "linear_num_value_heads"):
        return 0
    share = shape.layer_types.count("linear_attention") / len(shape.layer_types)
    return share * 80 * shape.linear_num_value_heads * shape.linear_value_head_dim
