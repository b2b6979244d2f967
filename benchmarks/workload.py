"""One round's work with every token count fixed, as measured in `full` prompts of real ALFWorld games."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from transformers import Qwen2Config, Qwen2ForCausalLM

from actors.rollout.engines import Request
from t2spo_ray.config import Config, ModelConfig
from t2spo_ray.modeling.hub import fetch_policy
from t2spo_ray.prompt import Prompt
from t2spo_ray.types import Assignment, Episode, Reply, Step

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
FIXED, TASK, REST = 86, 15, (200, 430)
"""A prompt's tokens: the same in all, the same in a group, and the range of a step's own."""
SUCCESS = 0.6
"""The share of episodes that end before the step limit, anywhere from a sixth of it."""


@dataclass(frozen=True)
class Workload:
    shape: dict[str, int]
    tasks: int
    group_size: int
    max_steps: int
    reply: int
    minibatch: int
    microbatch_tokens: int
    device: str
    pretrained: str | None = None
    """A model of this shape on the Hub, in place of random weights."""
    engine: str = "transformers"
    dtype: str = "float32"

    def config(self, **learner: object) -> Config:
        gpus = int(self.device == "cuda")
        rollout = {"engine": self.engine, "max_reply_tokens": self.reply, "gpus": gpus, "vllm": {"cpu_compile": True}}
        return Config.model_validate(
            {
                "model": {"dtype": self.dtype},
                "rollout": rollout | {"tasks": self.tasks, "group_size": self.group_size},
                "algorithm": {"name": "grpo"},
                "learner": {"minibatch": self.minibatch, "microbatch_tokens": self.microbatch_tokens, **learner},
            }
        )

    def write_model(self, folder: Path) -> None:
        if self.pretrained:
            shutil.copytree(fetch_policy(ModelConfig(name=self.pretrained)).folder, folder, dirs_exist_ok=True)
            return
        torch.manual_seed(0)
        with torch.device(self.device):
            model = Qwen2ForCausalLM(Qwen2Config(**self.shape, tie_word_embeddings=True))
        model.save_pretrained(folder)

    def lengths(self) -> list[int]:
        rng, count = np.random.default_rng(0), self.tasks * self.group_size
        early = np.linspace(self.max_steps / 6, self.max_steps - 1, round(SUCCESS * count)).round().clip(1)
        return rng.permutation([*early, *[self.max_steps] * (count - len(early))]).astype(int).tolist()

    def request(self, episode: int, step: int) -> Request:
        def tokens(count: int, *seed: int) -> np.ndarray:
            return np.random.default_rng(seed).integers(self.shape["vocab_size"], size=count, dtype=np.int32)

        own = (3, episode, step) if step else (2, episode // self.group_size)
        rest = tokens(int(np.random.default_rng(own).integers(*REST)), *own)
        prompt = np.concatenate([tokens(FIXED, 0), tokens(TASK, 1, episode // self.group_size), rest])
        return Request(Prompt(prompt), 1.0, episode * self.max_steps + step)

    def episode(self, number: int, replies: list[Reply]) -> Episode:
        steps = [
            Step("", (), self.request(number, at).prompt.ids, reply, "", "", False, True, 0)
            for at, reply in enumerate(replies)
        ]
        assignment = Assignment("", 1, *divmod(number, self.group_size), 0, 1.0)
        won = len(steps) < self.max_steps
        return Episode(assignment, steps, "success" if won else "truncated", "").with_score(float(won))


def _qwen(layers: int, hidden: int, inner: int, heads: int, kv_heads: int, vocabulary: int) -> dict[str, int]:
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "vocab_size": vocabulary}
    return sizes | {"num_hidden_layers": layers, "num_attention_heads": heads, "num_key_value_heads": kv_heads}


SIZES = {
    "gpu": Workload(_qwen(28, 1536, 8960, 12, 2, 151936), 16, 8, 50, 100, 256, 8192, "cuda", dtype="bfloat16"),
    # The head has the same share of the weights as in Qwen2.5-1.5B.
    "cpu": Workload(_qwen(3, 192, 1120, 6, 1, 2048), 2, 8, 12, 100, 32, 2048, "cpu"),
    # Two of these rows make a micro-batch of TRL's, so both sides hold about as many tokens in a pass.
    "pretrained": Workload({"vocab_size": 49152}, 1, 4, 8, 64, 256, 1536, "cpu", pretrained=SMOLLM2),
}
