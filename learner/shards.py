"""Writes a sharded model's tensors as safetensors files, of which every rank writes its share."""

from collections.abc import Callable, Iterator

import safetensors.torch

from learner.ranks import Ranks, full_tensor
from t2spo_ray.modeling.policy import Weights, host_copies, in_buckets

FILE_BYTES = 1 << 30


def plan_files(tensors: Weights, ranks: Ranks) -> list[list[str]]:
    """The names in each file, in order. Files are small enough that every rank gets one."""
    limit = min(FILE_BYTES, sum(tensor.nbytes for tensor in tensors.values()) / ranks.size)
    return [[*bucket] for bucket in in_buckets(tensors.items(), limit)]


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
            yield first + ranks.rank, safetensors.torch.save(dict(host_copies(convert(own).items())), {"format": "pt"})
