"""`t2spo doctor`: every check of a run's start, and a few more, with none stopping the others.

A check is a function of the config, which returns what it found or raises a `T2spoError`.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from importlib import metadata
from typing import Any

import ray
import torch
from packaging.requirements import Requirement

from actors.backends.ray import cluster
from actors.driver import capacity, launch, manifest, preflight
from actors.driver.compilers import compiling_sections
from actors.rollout.engines.support import require_vllm
from actors.rollout.episode import Situation
from actors.rollout.limits import require_prompt_fits
from actors.rollout.moves import begin
from actors.rollout.splits import Splits, with_validation
from actors.workers import required_actors
from envs import EnvSpec
from envs.mix import split_id
from t2spo_ray.config import TINY, Config
from t2spo_ray.errors import ConfigError, T2spoError
from t2spo_ray.method.estimator.checkpoint import estimator_in_words
from t2spo_ray.method.registry import algorithm_needs, resolved
from t2spo_ray.modeling.chat import Chat
from t2spo_ray.modeling.hub import fetch_encoder, fetch_policy
from t2spo_ray.modeling.messages import MessageEncoder
from t2spo_ray.monitoring.wandb_log import wandb_mode
from t2spo_ray.types import Assignment

PROMPTS_TRIED = 20
NEEDS = {
    "prompts": ("data", "policy"),
    "memory": ("run folder", "policy", "algorithm", "resources"),
    "estimator": ("algorithm",),
    "resources": ("algorithm",),
    "compilers": ("resources",),
}
"""The checks that must have passed before each can run."""


def run_checks(config: Config, say: Callable[[str], None]) -> list[str]:
    """Print what each check found, and return the names of those that failed."""
    load = cache(lambda: preflight.load_env(with_validation(config)))  # a large task file is read once
    checks: dict[str, Callable[[Config], str]] = {
        "versions": versions,
        "run folder": run_folder,
        "data": lambda _: data(*load()),
        "policy": policy,
        "prompts": lambda _: prompts(*load()),
        **{check.__name__: check for check in (algorithm, estimator, resources, compilers, memory, wandb)},
    }
    faults: list[str] = []
    for name, check in checks.items():
        if lacking := [each for each in NEEDS.get(name, ()) if each in faults]:
            say(f"skipped {name}: it needs {' and '.join(lacking)}")
            continue
        try:
            say(f"ok      {name}: {check(config)}")
        except T2spoError as error:
            faults.append(name)
            say(f"FAILED  {name}: {error}")
    return faults


def versions(config: Config) -> str:
    require_vllm(config)
    preflight.require_tensorboard(config)
    installed = {package.name.lower().replace("_", "-"): package for package in metadata.distributions()}
    wanted = map(Requirement, installed["t2spo-ray"].requires or () if "t2spo-ray" in installed else ())
    for need in wanted:
        package = installed.get(need.name)
        if package and not need.specifier.contains(package.version, prereleases=True):
            raise ConfigError(f"{need.name} is {package.version}. Install {need.name}{need.specifier}")
    return ", ".join(f"{name} {version}" for name, version in manifest.versions().items())


def run_folder(config: Config) -> str:
    _, run = launch.choose_folder(config)
    if run.manifest() and run.store.in_use():
        raise ConfigError(f"another job is writing to {run}")
    return f"{run} goes on after round {run.latest().round}" if run.manifest() else f"{run} is free"


def data(config: Config, env_spec: EnvSpec, splits: Splits) -> str:
    tasks = splits.train
    held_out = splits.held_out
    seeds = len(preflight.seed_episodes(config, env_spec, held_out))
    found = [f"{len(tasks)} tasks to train on and {len(held_out)} held out", *env_spec.warnings(tasks, held_out)]
    return "; ".join(found + [f"{seeds} successes seed the history"] * bool(seeds))


def policy(config: Config) -> str:
    pinned, _ = manifest.pin_models(config, estimator=False)
    models = [each for each in (pinned.model, pinned.teacher) if each.name]
    return ", taught by ".join(f"{each.name}{f' at {each.revision}' if each.revision else ''}" for each in models)


def prompts(config: Config, env_spec: EnvSpec, splits: Splits) -> str:
    if config.model.name == TINY:
        return "the warm start makes the tokenizer, and checks them"
    folder = fetch_policy(config.model).folder
    config = capacity.with_longest_prompts(folder, config)
    encoder = MessageEncoder(Chat.load(folder, config))
    lengths = []
    for name, member in env_spec.members.items():
        if member.is_agent:
            continue
        own = config.with_env(member.config)
        prompter = member.prompter(think=config.thinks)
        with member.opened() as env:
            for task in splits.by_env[name][:PROMPTS_TRIED]:
                first, tools = begin(env, split_id(task, env_spec.members)[1], own)
                situation = Situation(Assignment(task, 0, 0, 0, 0, 1.0), env, prompter, own, tools, first)
                lengths.append((len(encoder.encode(situation.messages, tools)), task))
    if not lengths:
        return "the agent writes them"
    longest, task = max(lengths)
    require_prompt_fits(longest, task, config)
    return f"first prompts have up to {longest} of {config.rollout.prompt_tokens} tokens; later ones are longer"


def algorithm(config: Config) -> str:
    preflight.load_needs(config)
    return config.algorithm.name


def estimator(config: Config) -> str:
    if not algorithm_needs(config).estimator:
        return "none is needed"
    chosen = resolved(config).estimator
    if chosen.features == "encoder":
        fetch_encoder(chosen)
    return estimator_in_words(chosen)


def resources(config: Config) -> str:
    here = ", ".join(f"{card.name} of {card.total_memory / 1e9:.0f} GB" for card in _cards()) or "no GPU"
    if not config.run.ray:
        preflight.require_local_gpu(config, [*required_actors(config)])
        return f"this machine has {here}"
    with cluster.connect():
        cluster.require_resources(required_actors(config))
        total = ray.cluster_resources()
        nodes = sum(node["Alive"] for node in ray.nodes())
    return f"{total.get('CPU', 0):g} CPUs and {total.get('GPU', 0):g} GPUs on {nodes} node(s); this machine has {here}"


def compilers(config: Config) -> str:
    with cluster.connect() if config.run.ray and compiling_sections(config) else nullcontext():
        return preflight.require_compilers(config, print)


def memory(config: Config) -> str:
    config, run = launch.choose_folder(config)
    with cluster.connect() if config.run.ray and (config.learner.gpus or config.rollout.gpus) else nullcontext():
        return preflight.require_room(preflight.with_prompt_limit(config, print), run, print)


def wandb(config: Config) -> str:
    return wandb_mode(config.wandb)


def _cards() -> list[Any]:
    return [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
