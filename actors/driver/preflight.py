"""The checks that come before a run folder exists."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch

import envs
from actors.driver import capacity
from actors.driver.compilers import compiler_fault, compiling_sections
from actors.rollout.demonstrations import read_demonstrations
from actors.rollout.engines.support import require_supported
from actors.rollout.env_calls import guarded, retried
from actors.rollout.splits import Splits
from envs import EnvSpec
from envs.mix import split_id
from envs.recorded import recorded, with_states
from learner.loss import load_loss
from learner.readings import reading_type
from t2spo_ray.config import DISTILL, TINY, Config, Resources
from t2spo_ray.config.loading import with_settings
from t2spo_ray.errors import ConfigError, ModelError
from t2spo_ray.method.registry import ALGORITHMS, algorithm_needs, refuse_ignored_keys, resolved
from t2spo_ray.modeling.hub import fetch_policy
from t2spo_ray.packages import require_extra
from t2spo_ray.runs.folder import RunFolder
from t2spo_ray.types import Episode, Needs

T = TypeVar("T")


def require_local_gpu(config: Config, sections: Sequence[str]) -> None:
    """Refuse GPUs in these config sections if this machine has none. It is for work without Ray."""
    keys = [f"{name}.gpus" for name in sections if getattr(config, name).gpus]
    if keys and not torch.cuda.is_available():
        raise ConfigError(f"this machine has no GPU that torch can use. Set {' and '.join(keys)} to 0")


def require_tensorboard(config: Config) -> None:
    """Refuse `run.tensorboard` if the package is missing."""
    if config.run.tensorboard:
        require_extra("run.tensorboard", "tensorboard", "tensorboard")


def load_needs(config: Config) -> Needs:
    """What the algorithm needs. An unknown name, reading or loss is refused, and so is a key that it would ignore."""
    needs = algorithm_needs(config)
    refuse_ignored_keys(config)
    load_loss(config.algorithm)
    for name in needs.readings:
        reading_type(name)
    return needs


def load_env(config: Config) -> tuple[Config, EnvSpec, Splits]:
    """The config with the data folder that was chosen, the environment, and its tasks."""
    env_spec = envs.load(config.env)
    splits = Splits.of(env_spec, config)
    if config.rollout.constrained and any(member.is_agent for member in env_spec.members.values()):
        raise ConfigError("an agent's replies are free text. Set rollout.constrained=false, or use the `agent` recipe")
    settings: dict[str, object] = {"env.data": env_spec.config.data}
    if config.warmstart.data:
        one_pass = math.ceil(len(read_demonstrations(config.warmstart.data)) / config.warmstart.batch)
        settings["warmstart.steps"] = config.warmstart.steps or one_pass
    elif config.warmstart.steps:
        for name, member in env_spec.members.items():
            if config.warmstart.mistakes < 1 or member.is_agent:
                _, task = split_id(splits.by_env[name][0], env_spec.members)
                retried(partial(_require_teacher, member, task), config.rollout)
    return with_settings(config, settings), env_spec, splits


def _require_teacher(env_spec: EnvSpec, task: str) -> None:
    with env_spec.opened() as env:
        env_spec.teacher(env, guarded(env.reset, task, shares_process=False), random.Random(0))


def seed_episodes(config: Config, env_spec: EnvSpec, held_out: Sequence[str]) -> list[Episode]:
    """The newest recorded successes that fill the history, oldest first. They count as from round 0."""
    source = config.estimator.seed_episodes
    if not (source and algorithm_needs(config).estimator):
        return []
    found: list[Episode] = []
    rows = 0
    wanted = resolved(config).estimator.capacity
    barred = {*held_out}
    prompter = env_spec.prompter(think=False)
    for episode in recorded(source):
        if episode.success and not episode.assignment.held_out:
            task = episode.assignment.task
            if task in barred:
                raise ConfigError(f"estimator.seed_episodes: {source} has {task}, which this run holds out. Remove it")
            episode = replace(episode, assignment=replace(episode.assignment, round=0))
            found.append(with_states(episode, prompter, config.estimator.state_fields))
            rows += len(episode.steps)
            if rows >= wanted:
                break
    if rows < config.estimator.min_support:
        raise ConfigError(
            f"estimator.seed_episodes: {source} has {rows} steps of training successes, and credit needs "
            f"estimator.min_support={config.estimator.min_support}. Record more, or lower that"
        )
    return found[::-1]


def require_room(config: Config, run: RunFolder, say: Callable[[str], None]) -> str:
    """What the run will need of GPU memory and of disk, by estimate. A run that cannot fit is refused.

    With `run.ray`, Ray must be connected.
    """
    if config.model.name == TINY:
        return "the tiny policy needs a few megabytes"
    folder = fetch_policy(config.model).folder
    disk = capacity.require_disk_space(run, config, capacity.checkpoint_bytes(folder, config))
    card = _card(config, say)
    return f"{capacity.require_gpu_memory(folder, config, card)}; {disk}" if card else disk


def require_compilers(config: Config, say: Callable[[str], None], among: Sequence[str] = ("learner", "rollout")) -> str:
    """Which actors compile code. A node that lacks the tools for that is refused. Ray must be connected, if used."""
    sections = {name: remedy for name, remedy in compiling_sections(config).items() if name in among}
    for section, remedy in sections.items():
        actor = getattr(config, section)
        if fault := _where_it_runs(partial(compiler_fault, on_gpu=bool(actor.gpus)), actor, config, say):
            raise ConfigError(
                f"the {section} actor compiles code as it runs, but on its node {fault}. Install a compiler and "
                f"Python's headers on every node (on Debian: build-essential and python3-dev), or set {remedy}"
            )
    return f"found for the {' and the '.join(sections)} actor" if sections else "none is needed"


def with_prompt_limit(config: Config, say: Callable[[str], None]) -> Config:
    """The config with `rollout.max_prompt_tokens` set, unless the warm start has yet to make the model."""
    if config.rollout.max_prompt_tokens or config.model.name == TINY:
        return config
    return capacity.with_longest_prompts(fetch_policy(config.model).folder, config, _card(config, say))


def _card(config: Config, say: Callable[[str], None]) -> int:
    """The bytes of one of the run's GPUs, or 0 if it uses none."""
    on_gpus = [each for each in (config.learner, config.rollout) if each.gpus]
    return _where_it_runs(_card_bytes, on_gpus[0], config, say) if on_gpus else 0


def _where_it_runs(function: Callable[[], T], actor: Resources, config: Config, say: Callable[[str], None]) -> T:
    """The function's result on hardware that the actor could get."""
    if not config.run.ray:
        return function()
    from actors.backends.ray.cluster import on_a_node

    return on_a_node(function, actor, say)


def _card_bytes() -> int:
    return torch.cuda.get_device_properties(0).total_memory


def warnings(config: Config) -> list[str]:
    """Settings that are allowed, but with which a run can learn little or nothing."""
    compares = config.algorithm.name in ALGORITHMS.keys() - {DISTILL} and not algorithm_needs(config).critic
    if config.rollout.group_size == 1 and compares:
        return [
            "with rollout.group_size=1 an episode has none to be compared with, so its outcome teaches nothing. "
            "Raise it, or use algorithm.name=ppo"
        ]
    return []


def require_policy_fits(folder: Path, config: Config) -> None:
    """Refuse a folder that is no whole model, or a model with too few positions for a prompt and a reply."""
    if not (folder / "config.json").is_file() or not any(folder.glob("model*.safetensors")):
        raise ModelError(
            f"model.name: {folder} lacks config.json or model.safetensors. Name a whole Hugging Face model with "
            "safetensors weights, or a LoRA adapter. For a run's policy, name the folder that `t2spo export` writes"
        )
    require_supported(folder, config)
    positions = capacity.context_tokens(folder, config)
    asked = (config.rollout.max_prompt_tokens or 1) + config.rollout.max_reply_tokens
    if positions and asked > positions:
        models = " or ".join(filter(None, [config.model.name, config.teacher.name]))
        raise ConfigError(
            f"rollout.max_prompt_tokens and rollout.max_reply_tokens add up to {asked}, but {models} "
            f"has {positions} positions. Lower them, or set rollout.max_prompt_tokens=null"
        )
