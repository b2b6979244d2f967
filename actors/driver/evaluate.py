"""Plays every task of a split with one policy, in this process."""

from contextlib import closing
from pathlib import Path

import envs
from actors.driver import preflight
from actors.rollout.engines import make_engine
from actors.rollout.engines.support import require_vllm
from actors.rollout.limits import require_few_faults
from actors.rollout.loop import RolloutLoop, run_to_end
from actors.rollout.policies import ModelPolicy
from t2spo_ray.config import Config
from t2spo_ray.modeling.chat import Chat
from t2spo_ray.runs.schedule import evaluation_round
from t2spo_ray.types import Episode


def evaluate(policy: Path, config: Config, round: int = 0) -> list[Episode]:
    """`eval.samples` episodes on each held-out task. They depend on the weights and `run.seed`, not on `round`."""
    require_vllm(config)
    preflight.require_local_gpu(config, ["rollout"])
    preflight.require_policy_fits(policy, config)
    env_spec = envs.load(config.env)
    assignments = evaluation_round(preflight.checked_tasks(env_spec, config.held_out_split, config), round, config)
    chat = Chat.load(policy, config)

    async def play() -> list[Episode]:
        with closing(make_engine(policy, chat.stop_ids, config)) as engine:
            model = ModelPolicy(engine, chat, config)
            model.resume(round)
            with closing(RolloutLoop(model, env_spec, config)) as rollout:
                return require_few_faults(await rollout.collect(assignments, set_aside=True), config)

    return run_to_end(play())
