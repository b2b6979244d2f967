"""Whole runs of TRL's GRPOTrainer, on one of our testbeds.

It samples, computes the loss and updates. Our episode loop stands in for the one that its user would write, so both
sides have the same tasks, prompts, token masks and evaluation. A step is a row, which has its episode's GRPO
advantage. A batch has a fixed size in TRL, so masked rows of two tokens fill it up.
"""

import asyncio
import os
import time
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from torch.nn.utils.rnn import pad_sequence
from trl import GRPOConfig, GRPOTrainer

import envs
from actors.rollout.engines import Request
from actors.rollout.loop import RolloutLoop, run_to_end
from actors.rollout.policies import ModelPolicy
from t2spo_ray.config import Config
from t2spo_ray.method.outcome import outcome_advantage
from t2spo_ray.modeling.chat import Chat
from t2spo_ray.runs.schedule import Sampler, evaluation_round
from t2spo_ray.types import Assignment, Episode, Mask, Reply, steps_of

MICROBATCH = 32
SAMPLING_MASK = 5
"""Its place in the result of `GRPOTrainer._generate`."""


class Generate:
    """An `Engine` that gives all waiting prompts to one call of `generate`, as TRL does without vLLM."""

    def __init__(self, trainer: GRPOTrainer) -> None:
        self._trainer = trainer
        self._waiting: list[tuple[Request, asyncio.Future[Reply]]] = []

    async def generate(self, request: Request) -> Reply:
        events = asyncio.get_running_loop()
        if not self._waiting:
            events.call_soon(self._answer, 0)
        self._waiting.append((request, done := events.create_future()))
        return await done

    def _answer(self, waited: int) -> None:
        if len(self._waiting) > waited:  # more may be on their way
            asyncio.get_running_loop().call_soon(self._answer, len(self._waiting))
            return
        waiting, self._waiting = self._waiting, []
        prompts = [torch.tensor(request.prompt, dtype=torch.long) for request, _ in waiting]
        ids = pad_sequence(prompts, batch_first=True, padding_value=-1, padding_side="left")
        masks: list[list[Mask]] = [[] for _ in waiting]

        def allowed(row: int, so_far: torch.Tensor) -> list[int]:
            said = tuple(so_far[ids.shape[1] :].tolist())
            longer = [each for each in waiting[row][0].choices or () if len(each) > len(said)]
            options = sorted({each[len(said)] for each in longer if each[: len(said)] == said})
            if options:
                masks[row].append(options)
            return options or [0]

        made = self._trainer.model.generate(
            ids.clamp(min=0),
            attention_mask=(ids >= 0).long(),
            generation_config=self._trainer.generation_config,
            prefix_allowed_tokens_fn=allowed,
        )
        for row, mask, (_, done) in zip(made[:, ids.shape[1] :].numpy(), masks, waiting, strict=True):
            done.set_result(Reply(row[: len(mask)].astype(np.int32), np.zeros(len(mask), np.float32), mask))


class StepTrainer(GRPOTrainer):
    """Trains as the config says. `curve` has the held-out success by seconds of training."""

    def __init__(self, config: Config, out: str) -> None:
        self._config = config
        self._chat = Chat.load(Path(config.model.name))
        self._env_spec = envs.load(config.env)
        self._sampler = Sampler({"": self._env_spec.checked_tasks(config.env.split)}, config)
        self._advantages = np.zeros(0)
        self._masks: list[Any] = []
        self._round = 0
        self._seconds = 0.0
        self._since = time.perf_counter()
        self.curve: dict[float, float] = {}
        rows = config.rollout.tasks * config.rollout.group_size * config.env.max_steps
        settings = GRPOConfig(
            out,
            max_steps=config.run.rounds * (rows // config.learner.minibatch),
            generation_batch_size=rows,
            num_generations=2,
            per_device_train_batch_size=MICROBATCH,
            gradient_accumulation_steps=config.learner.minibatch // MICROBATCH,
            beta=config.algorithm.kl,
            learning_rate=config.learner.lr,
            lr_scheduler_type="constant",
            max_completion_length=config.rollout.max_reply_tokens,
            generation_kwargs={"eos_token_id": [*self._chat.stop_ids]},
            seed=config.run.seed,
            bf16=False,
            use_cpu=True,
            gradient_checkpointing=False,
            save_strategy="no",
            logging_strategy="no",
            disable_tqdm=True,
            report_to="none",
        )
        super().__init__(
            config.model.name,
            reward_funcs=lambda prompts, **_: [0.0] * len(prompts),
            args=settings,
            train_dataset=Dataset.from_dict({"prompt": ["-"] * rows}),
            rollout_func=lambda prompts, _: self._rollout(len(prompts)),
        )
        policy = ModelPolicy(Generate(self), self._chat, config)
        self.loop = RolloutLoop(policy, self._env_spec, config)

    def score(self) -> None:
        """Add a point to the curve. The clock stands still meanwhile."""
        self._seconds += (time.perf_counter() - self._since) * bool(self._round)
        tasks = self._env_spec.checked_tasks(self._config.held_out_split)
        episodes = self._play(evaluation_round(tasks, self._round, self._config))
        self.curve[self._seconds] = float(np.mean([episode.success for episode in episodes]))
        self._since = time.perf_counter()

    def _play(self, assignments: list[Assignment]) -> list[Episode]:
        return run_to_end(self.loop.collect(assignments))

    def _rollout(self, rows: int) -> dict[str, Any]:
        if self._round % self._config.eval.every == 0:
            self.score()
        self._round += 1
        episodes = self._play(self._sampler.assignments(self._round))
        steps = steps_of(episodes)
        filling = rows - len(steps)
        self._advantages = np.pad(outcome_advantage(episodes, self._config.algorithm), (0, filling))
        self._masks = [step.reply.allowed for step in steps] + [[[0]]] * filling
        return {
            "prompt_ids": [step.prompt.tolist() for step in steps] + [[0]] * filling,
            "completion_ids": [step.reply.ids.tolist() for step in steps] + [[0]] * filling,
            "env_mask": [[1] * len(step.reply.ids) for step in steps] + [[0]] * filling,
            "logprobs": None,
        }

    def _generate(self, prompts: list[Any]) -> tuple[Any, ...]:
        """TRL's loss can normalize over the tokens that were allowed, but it takes none from a `rollout_func`."""
        found = [*super()._generate(prompts)]
        found[SAMPLING_MASK] = self._masks
        return tuple(found)

    def _generate_and_score_completions(self, inputs: Any) -> dict[str, Any]:
        batch = super()._generate_and_score_completions(inputs)
        return batch | {"advantages": torch.tensor(self._advantages, dtype=torch.float32)}


def trl_curve(config: Config) -> dict[float, float]:
    """TRL's held-out success at each evaluation, by the seconds of training before it."""
    os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
    with TemporaryDirectory() as out:
        trainer = StepTrainer(config, out)
        with closing(trainer.loop):
            trainer.train()
            trainer.score()
    return trainer.curve
