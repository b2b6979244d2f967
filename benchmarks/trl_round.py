"""A round by TRL's GRPOTrainer, with the same model, prompts, reply lengths and loss terms as ours.

TRL gets a row for each step. Episodes that have ended leave the batch, and activations are not recomputed. Its batches
have a fixed size, so it leaves out the few rows that fill no micro-batch.
"""

import math
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from benchmarks.workload import Workload
from learner.tiny import tiny_tokenizer
from t2spo_ray.config import Config


def trl_round(
    folder: Path, work: Workload, config: Config, phase: Callable[[str], AbstractContextManager[None]]
) -> None:
    """Play and train one round, within `phase("rollout")` and `phase("learner")`."""
    longest = max(len(work.request(0, step).prompt) for step in range(work.lengths()[0])) + work.reply
    micro = 2 ** int(np.log2(max(1, min(work.minibatch, work.microbatch_tokens // longest))))
    updates = math.ceil(sum(work.lengths()) / work.minibatch)
    minibatch = sum(work.lengths()) // updates // micro * micro
    count = updates * minibatch

    def rollout(_: object, trainer: GRPOTrainer) -> dict[str, Any]:
        with phase("rollout"):
            prompts, replies = _play(trainer.model, work)
        learning.enter_context(phase("learner"))
        return {"prompt_ids": prompts[:count], "completion_ids": replies[:count], "logprobs": None}

    os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
    with TemporaryDirectory() as out, ExitStack() as learning:
        settings = GRPOConfig(
            out,
            max_steps=updates,
            generation_batch_size=count,
            num_generations=2,
            per_device_train_batch_size=micro,
            gradient_accumulation_steps=minibatch // micro,
            beta=config.algorithm.kl,
            entropy_coef=config.algorithm.entropy,
            epsilon=config.algorithm.clip,
            learning_rate=config.learner.lr,
            bf16=work.device == "cuda",
            use_cpu=work.device == "cpu",
            gradient_checkpointing=False,
            save_strategy="no",
            logging_strategy="no",
            disable_tqdm=True,
            report_to="none",
        )
        GRPOTrainer(
            str(folder),
            reward_funcs=lambda prompts, **_: [float(at % 2) for at in range(len(prompts))],
            args=settings,
            train_dataset=Dataset.from_dict({"prompt": ["-"] * count}),
            processing_class=tiny_tokenizer(["-"]),
            rollout_func=rollout,
        ).train()


@torch.no_grad()
def _play(model: Any, work: Workload) -> tuple[list[list[int]], list[list[int]]]:
    """The prompts and replies of all steps, by one `generate` for each step of the episodes in play."""
    prompts: list[list[int]] = []
    replies: list[list[int]] = []
    for step in range(max(work.lengths())):
        asked = [work.request(at, step) for at, length in enumerate(work.lengths()) if step < length]
        lengths, width = [each.max_tokens or work.reply for each in asked], max(len(each.prompt) for each in asked)
        ids, mask = torch.zeros((2, len(asked), width), dtype=torch.long, device=model.device)
        for row, each in enumerate(asked):
            ids[row, -len(each.prompt) :], mask[row, -len(each.prompt) :] = torch.tensor(each.prompt), 1
        sampling = {"do_sample": True, "top_k": 0, "eos_token_id": None, "pad_token_id": 0, "use_cache": True}
        made = model.generate(ids, attention_mask=mask, max_new_tokens=max(lengths), **sampling)
        prompts += [each.prompt.tolist() for each in asked]
        replies += [row[width : width + length].tolist() for row, length in zip(made, lengths, strict=True)]
    return prompts, replies
