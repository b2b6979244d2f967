"""Saving and restoring: a restored learner has the saved one's weights, and takes the same next step."""

import gc
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from benchmarks.gpu.inputs import Setup
from benchmarks.gpu.runner import CheckFailed
from learner.checkpoint import restore_learner, save_learner
from learner.update import Learner
from t2spo_ray.runs.store import open_store

GRADIENT_SCALE = 1e-5
"""Small enough that the gradient is not clipped, so that the order of a sum cannot change a step."""


def check_checkpoint(setup: Setup) -> Iterator[str]:
    """Save a learner after a step, restore it into a new one, and compare the two bit for bit."""
    learner = setup.learner()
    _step(learner, seed=1)
    with TemporaryDirectory(dir=setup.folder) as folder:
        store = open_store(folder)
        began = time.perf_counter()
        save_learner(learner, store, "checkpoint")
        size = sum(file.stat().st_size for file in Path(folder).rglob("*"))
        yield f"saved {size / 1e9:.3g} GB in {time.perf_counter() - began:.1f} s"
        saved = _checksums(learner)
        _step(learner, seed=2)
        stepped = _checksums(learner)

        del learner  # two would take most of the GPU
        gc.collect()
        learner = setup.learner()
        began = time.perf_counter()
        restore_learner(learner, store, "checkpoint", 1)
        seconds = time.perf_counter() - began
    if _checksums(learner) != saved:
        raise CheckFailed("the restored weights are not the saved ones")
    _step(learner, seed=2)
    if _checksums(learner) != stepped:
        raise CheckFailed("the restored optimizer takes another step than the saved one")
    yield f"restored in {seconds:.1f} s, with the same weights and the same next step"


def _step(learner: Learner, seed: int) -> None:
    """An optimizer step on a random gradient. That of a backward pass would not repeat exactly on a GPU."""
    torch.manual_seed(seed)
    for parameter in learner.policy.parameters:
        parameter.grad = torch.randn_like(parameter).mul_(GRADIENT_SCALE)
    learner.optimizers["optimizer"].step(0.0)


def _checksums(learner: Learner) -> list[int]:
    """The sum of each tensor's bits, for the trained weights and for the working weights that a forward pass uses."""
    tensors = [*learner.policy.parameters, *learner.policy.model.parameters()]
    return [int(each.detach().float().view(torch.int32).sum()) for each in tensors]
