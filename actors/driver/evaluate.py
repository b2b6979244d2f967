"""Plays every task of a split with one policy, in this process."""

from contextlib import closing
from pathlib import Path

import envs
from actors.driver import capacity, preflight
from actors.rollout.engines import make_engine
from actors.rollout.engines.support import require_vllm
from actors.rollout.limits import require_few_faults
from actors.rollout.loop import RolloutLoop, run_to_end
from actors.rollout.policies import ModelPolicy
from actors.rollout.rewards import Feedback
from actors.rollout.splits import Splits, held_out_tasks
from t2spo_ray.config import Config, RunConfig
from t2spo_ray.errors import ConfigError
from t2spo_ray.modeling.chat import Chat
from t2spo_ray.runs.schedule import evaluation_round
from t2spo_ray.types import Episode


def evaluate(policy: Path, config: Config, round: int = 0, trained_with: Config | None = None) -> list[Episode]:
    """`eval.samples` episodes on each held-out task. They depend on the weights and `run.seed`, not on `round`.

    `trained_with` is the config of the policy's run, if that is known.
    """
    require_vllm(config)
    preflight.require_local_gpu(config, ["rollout"])
    preflight.require_compilers(config.model_copy(update={"run": RunConfig(ray=False)}), print, ["rollout"])
    preflight.require_policy_fits(policy, config)
    config = capacity.with_longest_prompts(policy, config)
    env_spec = envs.load(config.env)
    tasks = held_out_tasks(env_spec, config)
    if trained_with and trained_with.env == config.env and config.held_out_split != config.env.split:
        train = Splits.of(env_spec, trained_with).train
        seen = {*tasks}.intersection(train) | env_spec.duplicates(train, tasks)
        if seen:
            raise ConfigError(
                f"{len(seen)} tasks of {config.held_out_split}, such as {min(seen)}, are among the run's training "
                "tasks, so its score there would not be held out. Choose another eval.split"
            )
    assignments = evaluation_round(tasks, round, config)
    chat = Chat.load(policy, config)

    async def play() -> list[Episode]:
        with closing(make_engine(policy, chat.stop_ids, config)) as engine:
            model = ModelPolicy(engine, chat, config)
            model.resume(round)
            with closing(RolloutLoop(model, env_spec, config)) as rollout:
                return await rollout.collect(assignments, set_aside=True)

    episodes = run_to_end(play())
    require_few_faults(episodes, config)
    return Feedback().completed(episodes, env_spec.members)
