"""Plays the tasks of a split with one policy, in this process, and keeps the episodes."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from actors.rollout.episode import Policy
from actors.rollout.limits import require_few_faults
from actors.rollout.loop import RolloutLoop, run_to_end
from actors.rollout.policies import ModelPolicy
from actors.rollout.remote import RemotePolicy
from actors.rollout.rewards import Feedback
from actors.rollout.splits import Splits, held_out_tasks, with_validation
from envs import EnvSpec
from t2spo_ray.config import Config, RunConfig
from t2spo_ray.config.loading import with_settings
from t2spo_ray.errors import ConfigError
from t2spo_ray.modeling.chat import Chat
from t2spo_ray.monitoring.metrics import outcome_metrics
from t2spo_ray.runs.episode_file import encode_steps, step_table
from t2spo_ray.runs.folder import EVALUATION, Manifest, RunFolder
from t2spo_ray.types import Assignment, Episode, Metrics

REMOTE_PROMPT_TOKENS = 1 << 20
"""A server has its own limit. Ours only bounds the bytes of an agent's request."""


def tasks_to_play(env_spec: EnvSpec, config: Config, recipe: Config, trained_with: Config | None) -> Sequence[str]:
    """The tasks of `eval.split`. Those of the training split are the ones that `recipe` would train on.

    `trained_with` is the config of the policy's run, if that is known.
    """
    if config.held_out_split == config.env.split:
        return Splits.of(env_spec, with_validation(recipe)).train
    tasks = held_out_tasks(env_spec, config)
    if trained_with and trained_with.env == config.env:
        train = Splits.of(env_spec, trained_with).train
        if seen := {*tasks}.intersection(train) | env_spec.duplicates(train, tasks):
            raise ConfigError(
                f"{len(seen)} tasks of {config.held_out_split}, such as {min(seen)}, are among the run's training "
                "tasks, so its score there would not be held out. Choose another eval.split"
            )
    return tasks


def play_locally(policy: Path, env_spec: EnvSpec, config: Config, assignments: list[Assignment]) -> list[Episode]:
    """The episodes of the model in a folder. They depend on its weights and `run.seed`, not on their round."""
    from actors.driver import capacity, preflight  # these import torch, which a model behind a URL does not need
    from actors.rollout.engines import make_engine
    from actors.rollout.engines.support import require_vllm

    require_vllm(config)
    preflight.require_local_gpu(config, ["rollout"])
    preflight.require_compilers(config.model_copy(update={"run": RunConfig(ray=False)}), print, ["rollout"])
    preflight.require_policy_fits(policy, config)
    config = capacity.with_longest_prompts(policy, config)
    chat = Chat.load(policy, config)

    async def play() -> list[Episode]:
        with closing(make_engine(policy, chat.stop_ids, config)) as engine:
            model = ModelPolicy(engine, chat, config)
            model.resume(assignments[0].round)
            return await _collect(model, env_spec, config, assignments)

    return run_to_end(play())


def play_remotely(url: str, env_spec: EnvSpec, config: Config, assignments: list[Assignment]) -> list[Episode]:
    """The episodes of `model.name` behind OpenAI's chat API."""
    config = with_settings(config, {"rollout.max_prompt_tokens": REMOTE_PROMPT_TOKENS})

    async def play() -> list[Episode]:
        model = RemotePolicy(url, config)
        async with model.client:
            return await _collect(model, env_spec, config, assignments)

    return run_to_end(play())


def keep(episodes: list[Episode], folder: RunFolder, config: Config, origin: Manifest) -> Metrics:
    """Write an evaluation as a run folder, and return its metrics. One with too many faults is then refused."""
    round = episodes[0].assignment.round
    metrics = {"round": round, **outcome_metrics("eval", episodes, config.algorithm)}
    if any(episode.steps for episode in episodes):
        with folder.store.locked():
            folder.require_unused()
            folder.describe(config, {EVALUATION: origin})
            folder.store.write(folder.episodes("eval", round), encode_steps(step_table(episodes)))
            folder.append_metrics(metrics)
    require_few_faults(episodes, config)
    return metrics


async def _collect(policy: Policy, env_spec: EnvSpec, config: Config, assignments: list[Assignment]) -> list[Episode]:
    with closing(RolloutLoop(policy, env_spec, config)) as rollout:
        return Feedback().completed(await rollout.collect(assignments, set_aside=True), env_spec.members)
