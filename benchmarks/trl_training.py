"""Whole runs of TRL's GRPOTrainer, on a task that is one conversation.

TRL samples, computes the advantages and the loss, and updates. Our episode loop stands in for its tool loop, so both
sides have the same tasks, prompts and evaluation. As in its own loop, an episode is one row, with the tools' results
masked, and each turn is one call of `generate` for all episodes.
"""

import asyncio
import os
import time
from contextlib import closing, suppress
from copy import deepcopy
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from peft import LoraConfig
from torch.nn.utils.rnn import pad_sequence
from trl import GRPOConfig, GRPOTrainer

import envs
from actors.driver.evaluate import play_locally
from actors.rollout.engines import Request
from actors.rollout.loop import RolloutLoop, run_to_end
from actors.rollout.policies import ModelPolicy
from t2spo_ray.config import Config
from t2spo_ray.modeling.chat import Chat
from t2spo_ray.runs.schedule import Sampler, evaluation_round
from t2spo_ray.types import Episode, Reply

MICROBATCH = 4
QUIET_SECONDS = 0.05
"""A turn starts when no prompt has come for this long. The wait takes no CPU time, so it is not counted."""


class Generate:
    """An `Engine` that gives all waiting prompts to one call of `generate`, as TRL does without vLLM."""

    def __init__(self, trainer: GRPOTrainer, stop_ids: list[int]) -> None:
        self._trainer = trainer
        self._stop_ids = stop_ids
        self._waiting: list[tuple[Request, asyncio.Future[Reply]]] = []

    async def generate(self, request: Request) -> Reply:
        events = asyncio.get_running_loop()
        if not self._waiting:
            events.call_soon(self._answer, 0)
        self._waiting.append((request, done := events.create_future()))
        return await done

    def _answer(self, waited: int) -> None:
        if len(self._waiting) > waited:
            asyncio.get_running_loop().call_later(QUIET_SECONDS, self._answer, len(self._waiting))
            return
        waiting, self._waiting = self._waiting, []
        prompts = [torch.tensor(request.prompt.ids, dtype=torch.long) for request, _ in waiting]
        ids = pad_sequence(prompts, batch_first=True, padding_value=-1, padding_side="left")
        with self._trainer.accelerator.autocast():
            made = self._trainer.model.generate(
                input_ids=ids.clamp(min=0),
                attention_mask=(ids >= 0).long(),
                generation_config=self._trainer.generation_config,
            )
        for row, (_, done) in zip(made[:, ids.shape[1] :].numpy(), waiting, strict=True):
            length = min(np.flatnonzero(np.isin(row, self._stop_ids)) + 1, default=len(row))
            done.set_result(Reply(row[:length].astype(np.int32), np.zeros(length, np.float32)))


def as_row(episode: Episode) -> dict[str, Any]:
    """An episode as a `rollout_func` returns it: its first prompt, the rest, and which of the rest was sampled."""
    first, last = episode.steps[0], episode.steps[-1]
    ids = np.concatenate([last.prompt, last.reply.ids])
    sampled = np.zeros(len(ids), int)
    for step in episode.steps:
        place = slice(len(step.prompt), len(step.prompt) + len(step.reply.ids))
        assert np.array_equal(ids[place], step.reply.ids), "the episode is not one growing conversation"
        sampled[place] = 1
    start = len(first.prompt)
    return {
        "prompt_ids": ids[:start].tolist(),
        "completion_ids": ids[start:].tolist(),
        "env_mask": sampled[start:].tolist(),
        "score": episode.score,
    }


class _Reached(Exception):
    """The run has reached its level."""


class EpisodeTrainer(GRPOTrainer):
    """Trains as the config says, with `updates` optimizer steps in each pass, until its success reaches `level`.

    `curve` has the held-out success by CPU seconds of training.
    """

    def __init__(self, config: Config, out: str, updates: int, level: float) -> None:
        self._level = level
        self._config = config
        chat = Chat.load(Path(config.model.name), config)
        self._env_spec = envs.load(config.env)
        self._sampler = Sampler({"": self._env_spec.checked_tasks(config.env.split)}, config)
        self._round = 0
        self._seconds = 0.0
        self._since = time.process_time()
        self.curve: dict[float, float] = {}
        rows, learner = config.rollout.tasks * config.rollout.group_size, config.learner
        settings = GRPOConfig(
            out,
            max_steps=config.run.rounds * updates * learner.epochs,
            num_iterations=learner.epochs,
            generation_batch_size=rows,
            num_generations=config.rollout.group_size,
            per_device_train_batch_size=MICROBATCH,
            gradient_accumulation_steps=rows // updates // MICROBATCH,
            beta=config.algorithm.kl,
            learning_rate=learner.lr,
            lr_scheduler_type="constant",
            max_completion_length=config.rollout.max_reply_tokens,
            generation_kwargs={"eos_token_id": [*chat.stop_ids]},
            seed=config.run.seed,
            model_init_kwargs={"dtype": config.model.dtype},
            bf16=config.model.dtype == "bfloat16",
            use_cpu=True,
            gradient_checkpointing=False,
            save_strategy="no",
            logging_strategy="no",
            disable_tqdm=True,
            report_to="none",
        )
        super().__init__(
            config.model.name,
            reward_funcs=lambda score, **_: score,
            args=settings,
            train_dataset=Dataset.from_dict({"prompt": ["-"] * config.rollout.tasks * config.run.rounds}),
            peft_config=LoraConfig(r=learner.lora.rank, lora_alpha=learner.lora.alpha, target_modules="all-linear"),
            rollout_func=lambda *_: self._rollout(),
        )
        self.loop = RolloutLoop(ModelPolicy(Generate(self, [*chat.stop_ids]), chat, config), self._env_spec, config)

    def score(self) -> None:
        """Add a point to the curve. The clock stands still meanwhile."""
        self._seconds += (time.process_time() - self._since) * bool(self._round)
        config = self._config
        assignments = evaluation_round(self._env_spec.checked_tasks(config.held_out_split), self._round, config)
        with TemporaryDirectory() as folder:  # so that one engine scores both sides
            deepcopy(self.model).float().merge_and_unload().save_pretrained(folder)
            self.processing_class.save_pretrained(folder)
            episodes = play_locally(Path(folder), self._env_spec, config, assignments)
        self.curve[self._seconds] = success = float(np.mean([episode.success for episode in episodes]))
        print(f"TRL: {success:.0%} after {self._round} rounds and {self._seconds:.0f} s", flush=True)
        if success >= self._level:
            raise _Reached
        self._since = time.process_time()

    def _rollout(self) -> dict[str, Any]:
        if self._round % self._config.eval.every == 0:
            self.score()
        self._round += 1
        rows = [*map(as_row, run_to_end(self.loop.collect(self._sampler.assignments(self._round))))]
        return {key: [row[key] for row in rows] for key in rows[0]} | {"logprobs": None}


def trl_curve(config: Config, updates: int, level: float) -> dict[float, float]:
    """TRL's held-out success at each evaluation, by the CPU seconds of training before it."""
    os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
    with TemporaryDirectory() as out:
        trainer = EpisodeTrainer(config, out, updates, level)
        with closing(trainer.loop), suppress(_Reached):
            trainer.train()
            trainer.score()
    return trainer.curve
