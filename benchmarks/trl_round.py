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
from torch.nn.utils.rnn import pad_sequence
from transformers import TrainerCallback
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
            prompts, replies, logprobs = _play(trainer, work)
        learning.enter_context(phase("learner"))
        return {"prompt_ids": prompts[:count], "completion_ids": replies[:count], "logprobs": logprobs[:count] or None}

    os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
    os.environ["VLLM_CPU_KVCACHE_SPACE"] = str(config.rollout.vllm.cpu_cache_gib)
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
            use_vllm=work.engine == "vllm",
            vllm_mode="colocate",
            vllm_max_model_length=config.rollout.prompt_tokens + config.rollout.max_reply_tokens,
            max_completion_length=config.rollout.max_reply_tokens,
            model_init_kwargs={"dtype": config.model.dtype},
            bf16=work.dtype == "bfloat16",
            use_cpu=work.device == "cpu",
            gradient_checkpointing=False,
            save_strategy="no",
            logging_strategy="no",
            disable_tqdm=True,
            report_to="none",
        )
        trainer = GRPOTrainer(
            str(folder),
            reward_funcs=lambda prompts, **_: [float(at % 2) for at in range(len(prompts))],
            args=settings,
            train_dataset=Dataset.from_dict({"prompt": ["-"] * count}),
            processing_class=None if work.pretrained else tiny_tokenizer(["-"]),
            rollout_func=rollout,
            callbacks=[_HoldMoments()],
        )
        # Skip the weight transfer, which fails where vLLM packs its weights for the CPU. It has these weights already.
        trainer._last_loaded_step = 0
        trainer.train()


class _HoldMoments(TrainerCallback):
    """Takes a step with no gradient first, as `benchmarks.round.hold_moments` does for us."""

    def on_train_begin(self, *_: Any, **trainer: Any) -> None:
        for parameter in trainer["model"].parameters():
            parameter.grad = torch.zeros_like(parameter)
        trainer["optimizer"].step()
        trainer["optimizer"].zero_grad()


def _play(trainer: Any, work: Workload) -> tuple[list[list[int]], list[list[int]], list[list[float]]]:
    """The prompts, the replies and vLLM's log-probabilities of all steps, in one batch for each step."""
    prompts: list[list[int]] = []
    replies: list[list[int]] = []
    logprobs: list[list[float]] = []
    for step in range(max(work.lengths())):
        asked = [work.request(at, step) for at, length in enumerate(work.lengths()) if step < length]
        batch = [each.prompt.ids.tolist() for each in asked]
        lengths = [each.max_tokens or work.reply for each in asked]
        prompts += batch
        if not trainer.use_vllm:
            replies += _generate(trainer.model, batch, lengths)
            continue
        from vllm import SamplingParams

        sampling = [SamplingParams(max_tokens=length, ignore_eos=True, logprobs=0) for length in lengths]
        inputs = [{"prompt_token_ids": prompt} for prompt in batch]
        for result in trainer.vllm_generation.llm.generate(inputs, sampling, use_tqdm=False):
            (output,) = result.outputs
            replies.append([*output.token_ids])
            logprobs.append([each[token].logprob for each, token in zip(output.logprobs, replies[-1], strict=True)])
    return prompts, replies, logprobs


@torch.no_grad()
def _generate(model: Any, prompts: list[list[int]], lengths: list[int]) -> list[list[int]]:
    ids = pad_sequence([*map(torch.tensor, prompts)], batch_first=True, padding_value=-1, padding_side="left")
    ids = ids.to(model.device)
    sampling = {"do_sample": True, "top_k": 0, "eos_token_id": None, "pad_token_id": 0, "use_cache": True}
    made = model.generate(ids.clamp(min=0), attention_mask=(ids >= 0).long(), max_new_tokens=max(lengths), **sampling)
    return [row[ids.shape[1] :][:length].tolist() for row, length in zip(made, lengths, strict=True)]
