"""What the parts share: the model's shape, the recipe's settings, and episodes of random tokens."""

import platform
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from transformers.utils.logging import disable_progress_bar

from actors.rollout.engines import Request
from benchmarks.workload import SIZES, Workload
from learner.update import Learner
from t2spo_ray.config import Config
from t2spo_ray.config.loading import load_config, with_settings
from t2spo_ray.method.registry import algorithm_needs, resolved
from t2spo_ray.prompt import Prompt
from t2spo_ray.types import Episode, Reply

RECIPE = "alfworld-1.5b"
SHALLOW_LAYERS = 4
"""The depth of the model whose gradients are checked. Each block runs the same kernels, and it is loaded many times."""
LORA = {"learner.lora.rank": 16}
TINY_SETTINGS = {
    "learner.minibatch": 16,
    "learner.microbatch_tokens": 1024,
    "estimator.history_rows": 64,
    "estimator.svd_dims": 4,
    "estimator.ensemble": 1,
}


class ShortPrompts(Workload):
    """A workload with every fourth token of each prompt. On these, a CPU attends as a GPU does in float32."""

    def request(self, episode: int, step: int) -> Request:
        request = super().request(episode, step)
        return replace(request, prompt=Prompt(request.prompt.ids[::4]))


@dataclass(frozen=True)
class Setup:
    """A round's workload, the recipe, and a scratch folder for the models."""

    work: Workload
    recipe: Config
    folder: Path

    @classmethod
    def of(cls, folder: Path, *, tiny: bool, compile: bool) -> "Setup":
        """The recipe's round on a GPU, or a tiny one on the CPU."""
        recipe = with_settings(load_config(RECIPE), (TINY_SETTINGS if tiny else {}) | {"learner.compile": compile})
        work = SIZES["gpu"]
        if tiny:
            shape = SIZES["cpu"].shape | {"num_hidden_layers": 2, "intermediate_size": 256, "num_key_value_heads": 2}
            small = replace(work, shape=shape, tasks=2, group_size=4, max_steps=4, reply=12, device="cpu")
            work = ShortPrompts(**vars(small))
        return cls(work, resolved(recipe), folder)

    @property
    def model(self) -> Path:
        """The folder of the model."""
        return self.folder / str(self.work.shape["num_hidden_layers"])

    def shallow(self) -> "Setup":
        """The same setup, with a model of at most `SHALLOW_LAYERS` layers."""
        layers = min(SHALLOW_LAYERS, self.work.shape["num_hidden_layers"])
        return replace(self, work=replace(self.work, shape=self.work.shape | {"num_hidden_layers": layers}))

    def with_settings(self, settings: Mapping[str, object]) -> "Setup":
        """The same setup, with some of the recipe's values changed, by dotted key."""
        return replace(self, recipe=with_settings(self.recipe, dict(settings)))

    def learner(self) -> Learner:
        """A new learner."""
        return Learner(self.model, self.recipe, algorithm_needs(self.recipe), self.work.device)


def write_models(setup: Setup) -> Iterator[str]:
    """Write the random weights that the other parts load, and describe the machine."""
    packages = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "peft"))
    yield f"Python {platform.python_version()}, {packages}"
    if setup.work.device == "cuda":
        card = torch.cuda.get_device_properties(0)
        yield f"{card.name} with {card.total_memory / 1e9:.1f} GB, CUDA {torch.version.cuda}"
    else:
        yield "a tiny model on the CPU, whose times and memory say nothing about a GPU"
    disable_progress_bar()
    for each in (setup, setup.shallow()):
        each.work.write_model(each.model)
    yield (
        f"Qwen2 with random weights: {setup.work.shape['num_hidden_layers']} layers of width "
        f"{setup.work.shape['hidden_size']}, and {setup.shallow().work.shape['num_hidden_layers']} for the gradients"
    )


def random_episodes(work: Workload) -> list[Episode]:
    """The workload's episodes with replies of random tokens. Their log-probabilities are left at 0."""
    rng = np.random.default_rng(0)

    def reply() -> Reply:
        ids = rng.integers(work.shape["vocab_size"], size=work.reply, dtype=np.int32)
        return Reply(ids, np.zeros(work.reply, np.float32))

    return [work.episode(number, [reply() for _ in range(length)]) for number, length in enumerate(work.lengths())]
