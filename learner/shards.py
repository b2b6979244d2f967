"""Writes a sharded model's tensors as safetensors files, of which every rank writes its share."""

from collections.abc import Callable, Iterator

import safetensors.torch
import torch

from learner.ranks import Ranks, full_tensor
from t2spo_ray.modeling.policy import Weights

FILE_BYTES = 1 << 30


def plan_files(tensors: Weights, ranks: Ranks) -> list[list[str]]:
    """The names in each file, in order. Files are small enough that every rank gets one."""
    sizes = {name: tensor.numel() * tensor.element_size() for name, tensor in tensors.items()}
    limit = min(FILE_BYTES, sum(sizes.values()) / ranks.size)
    files: list[list[str]] = []
    room = 0.0
    for name, size in sizes.items():
        if not files or size > room:
            files.append([])
            room = limit
        files[-1].append(name)
        room -= size
    return files


def own_files(
    tensors: Weights, ranks: Ranks, convert: Callable[[Weights], Weights] = dict
) -> Iterator[tuple[int, bytes]]:
    """The number and the content of each file that this rank is to write. All ranks must run it to its end.

    Gathering a tensor needs every rank. So they first gather one file for each of them, and then write at once.
    """
    files = plan_files(tensors, ranks)
    for first in range(0, len(files), ranks.size):
        own: Weights = {}
        for rank, names in enumerate(files[first : first + ranks.size]):
            for name in names:
                whole = full_tensor(tensors[name])
                if rank == ranks.rank:
                    own[name] = whole.cpu()
        if own:
            yield first + ranks.rank, safetensors.torch.save(_separate(convert(own)), {"format": "pt"})


def _separate(tensors: Weights) -> Weights:
    """Copies that share no memory, as safetensors requires. Unfused experts are views of one tensor."""
    return {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
