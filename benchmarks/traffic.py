"""Counts the bytes that the learner's operations read and write for one pack, at Qwen2.5-1.5B's shape.

    python -m benchmarks.traffic

It runs on fake tensors, so it needs no GPU and little memory. The count has the reference pass, and a training pass
that adds to earlier gradients. Operations are counted one by one, so it shows nothing of what `learner.compile` fuses.
"""

import copy
import json
from typing import Any

import numpy as np
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import Qwen2Config, Qwen2ForCausalLM

from benchmarks.workload import SIZES
from learner.batching import Row
from learner.logprobs import ForwardPass
from learner.precision import MasterWeights, cast_parameters
from t2spo_ray.modeling.packing import enable_packing


class Counting(TorchDispatchMode):
    """Adds up the sizes of every operation's tensors, but for views and lookups' tables."""

    bytes = 0

    def __torch_dispatch__(self, operation: Any, _: object, given: Any = (), options: Any = None) -> Any:
        result = operation(*given, **(options or {}))
        if not operation.is_view and operation.namespace == "aten" and "view" not in operation.__name__:
            read = given[1:] if operation.__name__.startswith("embedding.") else given
            self.bytes += sum(each.nbytes for each in tree_leaves((read, result)) if isinstance(each, torch.Tensor))
        return result


def gigabytes(*, working_weights: bool) -> float:
    work, rng = SIZES["gpu"], np.random.default_rng(0)
    rows = [Row(work.request(0, step).prompt, rng.integers(1000, size=work.reply, dtype=np.int32)) for step in range(9)]
    forward = ForwardPass(torch.device("cpu"), torch.bfloat16, packed=True)
    with FakeTensorMode(allow_non_fake_inputs=True):
        enable_packing(model := Qwen2ForCausalLM(Qwen2Config(**work.shape, tie_word_embeddings=True)))
        reference = copy.deepcopy(model).requires_grad_(False)
        if working_weights:
            MasterWeights(model, torch.bfloat16)
            cast_parameters(reference, torch.bfloat16)
        for _ in range(2):
            with Counting() as counted:
                forward.replies(reference, rows, 1.0)
                sum(each.sum() for each in forward.replies(model, rows, 1.0)).backward()  # type: ignore[union-attr]
    return counted.bytes / 1e9


if __name__ == "__main__":
    before, after = gigabytes(working_weights=False), gigabytes(working_weights=True)
    print(
        json.dumps(
            {"autocast GB": round(before, 1), "working weights GB": round(after, 1), "ratio": round(after / before, 2)}
        )
    )
