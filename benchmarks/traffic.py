"""Counts the bytes that the learner's operations read and write for one pack, at Qwen2.5-1.5B's shape.

    python -m benchmarks.traffic

It runs on fake tensors, so it needs no GPU and little memory. The count has the reference pass, and a training pass
that adds to earlier gradients. For a compiled function it is the count of torch's compiler, after it has fused the
operations for a CPU.
"""

import copy
import json
import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch._inductor import metrics
from torch._inductor.compile_fx import compile_fx, compile_fx_inner, inductor_metrics_log
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import Qwen2Config, Qwen2ForCausalLM

from benchmarks.workload import SIZES
from learner.activations import recompute_gates
from learner.batching import Row
from learner.compiling import compile_blocks
from learner.head import FusedHead, logit_gradient, logprob_and_entropy
from learner.logprobs import ForwardPass
from learner.precision import MasterWeights, cast_parameters
from t2spo_ray.modeling import packing


class Counting(TorchDispatchMode):
    """Adds up the sizes of every operation's tensors, but for views and lookups' tables."""

    def __init__(self) -> None:
        super().__init__()
        self.bytes = 0
        self._backend = partial(compile_fx, inner_compile=self._fused)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, operation: Any, _: object, given: Any = (), options: Any = None) -> Any:
        result = operation(*given, **(options or {}))
        if not operation.is_view and operation.namespace == "aten" and "view" not in operation.__name__:
            read = given[1:] if operation.__name__.startswith("embedding.") else given
            self.bytes += sum(each.nbytes for each in tree_leaves((read, result)) if isinstance(each, torch.Tensor))
        return result

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The function, with each call counted as its fused kernels would be."""
        return torch.compile(function, dynamic=False, backend=self._backend)

    def _fused(self, graph: torch.fx.GraphModule, inputs: Any, **options: Any) -> Any:
        start = metrics.num_bytes_accessed
        kernels: Any = compile_fx_inner(graph, inputs, **options)
        moved = metrics.num_bytes_accessed - start
        assert moved > 0, "the compiler counted nothing"

        def run(given: list[Any]) -> Any:
            total, results = self.bytes + moved, graph(*given)  # the kernels cannot take fake tensors
            self.bytes = total
            return results

        kernels.current_callable = run
        return kernels


def gigabytes(*, working_weights: bool, compile: bool) -> float:
    work, rng, counted = SIZES["gpu"], np.random.default_rng(0), Counting()
    rows = [Row(work.request(0, step).prompt, rng.integers(1000, size=work.reply, dtype=np.int32)) for step in range(9)]
    head = (
        FusedHead(counted.compiled(logprob_and_entropy), counted.compiled(logit_gradient)) if compile else FusedHead()
    )
    forward = ForwardPass(torch.device("cpu"), torch.bfloat16, packed=True, head=head)
    with FakeTensorMode(allow_non_fake_inputs=True):
        packing.enable_packing(model := Qwen2ForCausalLM(Qwen2Config(**work.shape, tie_word_embeddings=True)))
        reference = copy.deepcopy(model).requires_grad_(False)
        if working_weights:
            MasterWeights(model, torch.bfloat16)
            cast_parameters(reference, torch.bfloat16)
            recompute_gates(model)
        for each in (model, reference) if compile else ():
            compile_blocks(each, counted.compiled)
        for _ in range(2):
            counted.bytes = 0
            with counted:
                forward.replies(reference, rows, 1.0)
                sum(each.sum() for each in forward.replies(model, rows, 1.0)).backward()  # type: ignore[union-attr]
    return counted.bytes / 1e9


def main() -> None:
    packing.LONG_PATH = 1 << 30  # attention as on a GPU
    inductor_metrics_log.setLevel(logging.INFO)  # the compiler counts only while it would log the count
    inductor_metrics_log.addFilter(lambda _: False)
    with torch._inductor.config.patch(force_disable_caches=True):
        found = {
            "autocast": gigabytes(working_weights=False, compile=False),
            "working weights": gigabytes(working_weights=True, compile=False),
            "and compiled": gigabytes(working_weights=True, compile=True),
        }
    print(json.dumps({f"{name} GB": round(count, 1) for name, count in found.items()}))


if __name__ == "__main__":
    main()
