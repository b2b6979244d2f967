"""Our step credit in TRL's GRPOTrainer (`pip install trl`), on the `recall` conversation.

    python examples/trl_credit.py [MODEL] [--rounds 20]

TRL gets one row for each episode, with the environment's tokens masked out. It would give all the row's tokens one
advantage; here the tokens of each reply get that step's.
"""

import argparse
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

import envs
from t2spo_ray import Trajectory, make_algorithm


class StepCreditTrainer(GRPOTrainer):
    """A GRPOTrainer for one process, whose dataset's prompts are the ids of an environment's tasks."""

    def __init__(self, model: str, env: envs.Env, args: GRPOConfig, algorithm: Any) -> None:
        self.env, self.algorithm = env, algorithm
        self.token_advantages: list[np.ndarray] = []
        super().__init__(
            model,
            reward_funcs=lambda score, **_: score,  # only logged
            args=args,
            train_dataset=Dataset.from_dict({"prompt": env.tasks("train")}),
            rollout_func=lambda tasks, _: self.rollout(tasks),
        )

    def rollout(self, tasks: list[str]) -> dict[str, Any]:
        """TRL's rows for these tasks. Each task comes `num_generations` times in a row, as a group."""
        played = [self.play(task, number // self.num_generations) for number, task in enumerate(tasks)]
        trajectories, prompts, completions, steps = zip(*played, strict=True)
        advantages = self.algorithm.advantages(trajectories)
        self.token_advantages = [each[at] * (at >= 0) for each, at in zip(advantages, steps, strict=True)]
        return {
            "prompt_ids": [*prompts],
            "completion_ids": [*completions],
            "logprobs": None,
            "env_mask": [(at >= 0).astype(int).tolist() for at in steps],
            "score": [sum(each.rewards) for each in trajectories],
        }

    def play(self, task: str, group: int) -> tuple[Trajectory, list[int], list[int], np.ndarray]:
        """An episode, its first prompt, the tokens after that, and the step of each; -1 for the environment's."""
        tokenizer, seen = self.processing_class, [self.env.reset(task)]
        asking = [{"role": "user", "content": seen[0].text}]
        prompt = tokenizer.apply_chat_template(asking, add_generation_prompt=True)["input_ids"]
        actions: list[str] = []
        tokens: list[int] = []
        steps: list[int] = []
        while not seen[-1].done:
            given = torch.tensor([prompt + tokens], device=self.model.device)
            reply = self.model.generate(given, generation_config=self.generation_config)[0, given.shape[1] :].tolist()
            actions.append(tokenizer.decode(reply, skip_special_tokens=True))
            seen.append(self.env.step(actions[-1]))
            ending = "" if reply[-1] == tokenizer.eos_token_id else tokenizer.eos_token
            chatml = f"{ending}\n<|im_start|>user\n{seen[-1].text}{tokenizer.eos_token}\n<|im_start|>assistant\n"
            answer = [] if seen[-1].done else tokenizer.encode(chatml, add_special_tokens=False)
            tokens, steps = tokens + reply + answer, steps + [len(actions) - 1] * len(reply) + [-1] * len(answer)
        texts, rewards = [each.text for each in seen], [each.reward for each in seen[1:]]
        return (
            Trajectory(texts[0], texts, actions, seen[-1].ending, group, rewards=rewards),
            prompt,
            tokens,
            np.array(steps),
        )

    def _generate_and_score_completions(self, inputs: Any) -> dict[str, Any]:
        batch = super()._generate_and_score_completions(inputs)
        batch["advantages"] = torch.zeros_like(batch["completion_ids"], dtype=torch.float32)
        for row, advantages in zip(batch["advantages"], self.token_advantages, strict=True):
            row[: len(advantages)] = torch.tensor(advantages)
        return batch

    def _compute_loss(self, model: Any, inputs: dict[str, Any]) -> Any:
        # TRL trims each micro-batch's padding, but not from advantages, which it takes to be one for a row.
        width = inputs["completion_ids"].shape[1]
        return super()._compute_loss(model, inputs | {"advantages": inputs["advantages"][:, :width]})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=20)
    args = parser.parse_args()
    config = GRPOConfig(
        "runs/trl",
        max_steps=args.rounds,
        num_generations=8,
        per_device_train_batch_size=8,
        gradient_accumulation_steps=8,
        max_completion_length=6,
        temperature=0.6,
        learning_rate=2e-5,
        logging_steps=1,
        bf16=False,
        gradient_checkpointing=False,
        report_to="none",
    )
    algorithm = make_algorithm("t2spo-gae")
    StepCreditTrainer(args.model, envs.make("recall"), config, algorithm).train()


if __name__ == "__main__":
    main()
