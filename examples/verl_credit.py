"""Our step credit in verl 0.9.1's synchronous trainer, for its multi-turn and tool agent loops.

    python examples/verl_credit.py algorithm.adv_estimator=grpo …    # with the arguments of verl.trainer.main_ppo

A step is a run of the policy's tokens in a row, and its observation is what came before that. verl would give all of an
episode's tokens one advantage; here the tokens of each step get that step's.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import ray
import torch
import transfer_queue as tq
from tensordict import TensorDict
from transfer_queue import KVBatchMeta
from verl.trainer import main_ppo
from verl.trainer.ppo.v1 import PPOTrainerSync, trainer_base

from t2spo_ray import Trajectory, make_algorithm

ALGORITHM = "t2spo-gae"


class StepCreditTrainer(PPOTrainerSync):
    """verl's trainer with our advantages. A registered advantage estimator would never see the observations."""

    def __init__(self, config: Any) -> None:
        if config.algorithm.use_kl_in_reward:
            raise ValueError("step credit ignores algorithm.use_kl_in_reward. Use actor.use_kl_loss")
        super().__init__(config)
        self.algorithm = make_algorithm(ALGORITHM)

    def _compute_advantage(self, batch: KVBatchMeta, metrics: dict[str, float]) -> KVBatchMeta:
        batch = super()._compute_advantage(batch, metrics)  # which also makes verl's importance weights
        fields = ["prompts", "responses", "loss_mask", "rm_scores"]
        data = tq.kv_batch_get(keys=batch.keys, partition_id=batch.partition_id, select_fields=fields)
        prompts, responses, masks, scores = (data[field].unbind() for field in fields)

        trajectories = []
        spans = []
        for (group, _), rows in sorted(rows_by_episode(batch).items()):
            steps = [
                (row, span, seen) for row in rows for span, seen in turns(prompts[row], responses[row], masks[row])
            ]
            if not steps:
                continue
            observations = [self.tokenizer.decode(seen) for _, _, seen in steps]
            actions = [self.tokenizer.decode(responses[row][span]) for row, span, _ in steps]
            score = float(scores[rows[-1]].sum())  # verl repeats it in an episode's other rows
            trajectories.append(
                Trajectory(
                    observations[0],
                    [*observations, ""],
                    actions,
                    "done",  # verl's scores do not say what a success is
                    group,
                    rewards=[0.0] * (len(steps) - 1) + [score],
                )
            )
            spans += [(row, span) for row, span, _ in steps]

        by_token = [torch.zeros(len(response)) for response in responses]
        by_step = [advantage for each in self.algorithm.advantages(trajectories) for advantage in each]
        for (row, span), advantage in zip(spans, by_step, strict=True):
            by_token[row][span] = advantage
        metrics.update(self.algorithm.metrics)
        nested = torch.nested.as_nested_tensor(by_token, layout=torch.jagged)
        output = TensorDict({"advantages": nested, "returns": nested}, batch_size=len(batch))
        return tq.kv_batch_put(keys=batch.keys, partition_id=batch.partition_id, fields=output)

    def _save_checkpoint(self) -> None:
        self.algorithm.save(self._credit_folder())  # first, since verl then marks the checkpoint as its latest
        super()._save_checkpoint()

    def _load_checkpoint(self) -> None:
        super()._load_checkpoint()
        if self.global_steps:
            self.algorithm.restore(self._credit_folder())

    def _credit_folder(self) -> Path:
        return Path(self.config.trainer.default_local_dir, f"global_step_{self.global_steps}", "step_credit")


def rows_by_episode(batch: KVBatchMeta) -> dict[tuple[str, str], list[int]]:
    """By group and member, an episode's rows in order. verl's keys are GROUP_MEMBER_INDEX, in a shuffled batch."""
    indexed = defaultdict(list)
    for row, (key, tag) in enumerate(zip(batch.keys, batch.tags, strict=True)):
        if not tag.get("is_padding"):
            group, member, index = key.rsplit("_", 2)
            indexed[group, member].append((int(index), row))
    return {episode: [row for _, row in sorted(rows)] for episode, rows in indexed.items()}


def turns(prompt: torch.Tensor, response: torch.Tensor, mask: torch.Tensor) -> Iterator[tuple[slice, torch.Tensor]]:
    """For each reply in a row: its place in the response, and the tokens that the policy was given just before it."""
    seen = prompt
    start = 0
    for is_reply, run in groupby(mask.tolist()):
        span = slice(start, start + len([*run]))
        if is_reply:
            yield span, seen
        else:
            seen = response[span]
        start = span.stop


@ray.remote
class TaskRunner(main_ppo.TaskRunnerV1.__ray_actor_class__):
    """verl's driver, in whose process our trainer takes the place of the synchronous one."""

    def run(self, config: Any) -> None:
        trainer_base.TRAINER_REGISTRY["sync"] = StepCreditTrainer
        super().run(config)


if __name__ == "__main__":
    main_ppo.TaskRunnerV1 = TaskRunner
    main_ppo.main()
