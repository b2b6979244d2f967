"""Whether a run fits its GPUs and its disk, by arithmetic on the model's config. No weight is loaded."""

import shutil
from pathlib import Path

from transformers import PreTrainedConfig

from learner.footprint import (
    PROCESS,
    SLEEPING_VLLM,
    Footprint,
    engine_bytes,
    estimator_bytes,
    gpu_layout,
    kv_cache_bytes,
    learner_room,
    sequence_bytes,
    weight_bytes,
)
from learner.model import adapted_layers
from learner.teacher import meta_teacher
from t2spo_ray.config import Config
from t2spo_ray.config.loading import with_settings
from t2spo_ray.config.rollout import PLAIN_PROMPT_TOKENS
from t2spo_ray.errors import ConfigError
from t2spo_ray.method.registry import algorithm_needs, resolved
from t2spo_ray.modeling.policy import meta_policy, text_config
from t2spo_ray.modeling.vision import tower_parameters
from t2spo_ray.runs.folder import RunFolder

REMEDIES = {
    "learner": "raise learner.ranks, set learner.lora.rank, or lower learner.microbatch_tokens",
    "estimator": "lower estimator.history_rows or estimator.ensemble, or set estimator.gpus=0",
    "vllm": "lower rollout.vllm.gpu_memory_utilization",
    "transformers": "lower rollout.concurrency, rollout.max_prompt_tokens or rollout.max_reply_tokens",
}


def require_gpu_memory(folder: Path, config: Config, card: float) -> str:
    """A line that says what each GPU will hold. A run that cannot fit GPUs of `card` bytes is refused."""
    config = resolved(config)
    wanted = algorithm_needs(config)
    if not wanted.estimator:
        config = config.model_copy(update={"estimator": config.estimator.model_copy(update={"gpus": 0})})
    model = meta_policy(folder, trust=config.model.trust_remote_code)
    parameters = model.num_parameters()
    frozen = tower_parameters(folder, config.model)
    tower = frozen * weight_bytes(config)
    footprint = Footprint.of(parameters, model.config, config, wanted)
    room = learner_room(parameters, model.config, config, card) - tower
    recompute, reshard = footprint.savings(config, room)
    needs = {
        "learner": PROCESS + footprint.peak(recompute=recompute, reshard=reshard) + tower,
        "estimator": estimator_bytes(config),
        "rollout": engine_bytes(parameters, model.config, config, card) + tower * (config.rollout.engine != "vllm"),
    }
    phases = [needs]
    on_vllm = config.rollout.engine == "vllm" and config.rollout.gpus
    if on_vllm and config.run.shared_gpu:
        idle = PROCESS + footprint.state - footprint.gradients + tower
        phases = [needs | {"rollout": SLEEPING_VLLM}, needs | {"learner": idle}]
    found = [_require_room(actors, phases, config, card) for actors in gpu_layout(config)]
    if config.learner.gpus and recompute:
        longer = f" for sequences of over {kept:,.0f} tokens" if (kept := footprint.tokens_kept(config, room)) else ""
        found.append(f"the learner recomputes activations (gradient checkpointing){longer}")
    if on_vllm:
        found.append(_require_kv_cache(parameters + frozen, model.config, config, card))
    return "; ".join(found) or "no GPU is used"


def context_tokens(folder: Path, config: Config) -> int | None:
    """The most tokens that a model and any teacher can both attend to, if their configs say."""
    trust = config.model.trust_remote_code
    shapes = [text_config(folder, trust=trust)]
    if config.teacher.name:
        shapes.append(meta_teacher(config.teacher, trust=trust).config.get_text_config())
    return min(filter(None, (getattr(shape, "max_position_embeddings", None) for shape in shapes)), default=None)


def with_longest_prompts(folder: Path, config: Config, card: float = 0) -> Config:
    """The config with `rollout.max_prompt_tokens` filled in, unless the user has set it.

    It is `context - max_reply_tokens`, halved until the run fits GPUs of `card` bytes.
    """
    if config.rollout.max_prompt_tokens:
        return config
    context = context_tokens(folder, config)
    limit = context - config.rollout.max_reply_tokens if context else PLAIN_PROMPT_TOKENS
    while True:
        config = with_settings(config, {"rollout.max_prompt_tokens": limit})
        if limit <= PLAIN_PROMPT_TOKENS or _fits(folder, config, card):
            return config
        limit = max(limit // 2, PLAIN_PROMPT_TOKENS)


def _fits(folder: Path, config: Config, card: float) -> bool:
    if config.rollout.engine == "vllm" and not config.rollout.gpus:
        shape = text_config(folder, trust=config.model.trust_remote_code)
        return sequence_bytes(shape, config) < config.rollout.vllm.cpu_cache_gib * 1e9
    try:
        return not card or bool(require_gpu_memory(folder, config, card))
    except ConfigError:
        return False


def checkpoint_bytes(folder: Path, config: Config) -> int:
    """The size of the trained weights and of AdamW's two moments, all in float32. The rest of a checkpoint is small."""
    model = meta_policy(folder, trust=config.model.trust_remote_code)
    rank = config.learner.lora.rank
    if rank:
        policy = body = rank * sum(sum(layer.weight.shape) for layer in adapted_layers(model).values())
    else:
        policy = model.num_parameters()
        body = model.base_model.num_parameters()
    return 12 * (policy + algorithm_needs(config).critic * (body + model.config.hidden_size + 1))


def require_disk_space(run: RunFolder, config: Config, size: int) -> str:
    """A line that says what checkpoints of `size` bytes will take. A local folder with less room is refused."""
    saved = run.checkpoints()
    start = max(saved, default=0)
    last = config.run.rounds
    every = config.run.checkpoint_every
    more = (last - 1) // every - start // every + 1 if start < last else 0
    if keep := config.run.keep_checkpoints:  # the best stays too, and an old one goes only once the new one is whole
        more += (last - start) // config.eval.every if config.run.save_best and config.eval.every else 0
        more = min(more, max(keep + bool(config.eval.every) - len(saved), 0) + 1)
    found = f"checkpoints of {_gb(size)} each need {_gb(more * size)} more in {run}"
    if "://" in str(run):
        return found
    path = Path(str(run)).absolute()
    free = shutil.disk_usage(next(each for each in (path, *path.parents) if each.exists())).free
    if more * size > free:
        raise ConfigError(
            f"{found}, which has {_gb(free)} free. Lower run.keep_checkpoints, set learner.lora.rank, "
            "or put run.dir on a larger disk or in S3"
        )
    return f"{found}, which has {_gb(free)} free"


def _require_room(actors: tuple[str, ...], phases: list[dict[str, float]], config: Config, card: float) -> str:
    """What one GPU holds in the phase of a round in which it is fullest."""
    needs = max(phases, key=lambda needs: sum(needs[name] for name in actors))
    found = " + ".join(f"{name} {_gb(needs[name])}" for name in actors) + f" on a GPU of {_gb(card)}"
    if sum(needs[name] for name in actors) <= card:
        return found
    remedies = [REMEDIES[config.rollout.engine if name == "rollout" else name] for name in dict.fromkeys(actors)]
    if "learner" in actors and False in (config.learner.recompute, config.learner.reshard):
        remedies.insert(0, "unset learner.recompute and learner.reshard")
    if "learner" in actors and config.teacher.name:
        remedies.append("choose a smaller teacher.name")
    if len(actors) > 1:
        remedies.append(f"use more GPUs, with {' and '.join(f'{name}.gpus=1' for name in dict.fromkeys(actors))}")
    raise ConfigError(f"this run would not fit, by estimate: {found}. To fit it, {'; or '.join(remedies)}")


def _require_kv_cache(parameters: int, shape: PreTrainedConfig, config: Config, card: float) -> str:
    """How many sequences fit in vLLM's share of a GPU. With fewer than are in play, some wait; with none it fails."""
    share = config.rollout.gpu_memory_share * card
    cache = kv_cache_bytes(parameters, config, card)
    sequence = sequence_bytes(shape, config) / max(1, int(config.rollout.gpus))
    if cache < sequence:
        raise ConfigError(
            f"vLLM may use {_gb(share)} of a GPU, but needs {_gb(share - cache)} and {_gb(sequence)} of KV "
            "cache for each sequence. Raise rollout.vllm.gpu_memory_utilization or rollout.gpus, or lower "
            "rollout.max_prompt_tokens or rollout.max_reply_tokens"
        )
    wanted = config.rollout.concurrency
    held = wanted if cache >= wanted * sequence else int(cache / sequence)
    return f"vLLM's KV cache of {_gb(cache)} holds {held} of {wanted} sequences at full length"


def _gb(size: float) -> str:
    return f"{size / 1e9:.1f} GB"
