"""Runs the official vLLM, which is built for CUDA, on a machine with no GPU.

Real: `AsyncLLM`, the engine's process and scheduler, the GPU worker's weight updates, both ends of each transfer, and
the model classes with their loaders. Stand-ins: the forward pass, CUDA's streams, Gloo for NCCL, and a mapped file for
CUDA's shared memory. Import this before anything else of vLLM, which chooses its platform once.
"""

import hashlib
import multiprocessing
import tempfile
from contextlib import nullcontext
from datetime import timedelta
from functools import partialmethod

import numpy as np
import torch
import vllm.platforms
from torch.distributed import ProcessGroupGloo
from vllm.platforms.interface import Platform, PlatformEnum


class NoKernels(Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"
    dist_backend = "gloo"

    @classmethod
    def get_attn_backend_cls(cls, *_, **__):
        return "vllm.v1.attention.backends.cpu_attn.CPUAttentionBackend"

    @classmethod
    def check_and_update_config(cls, vllm_config):
        vllm_config.parallel_config.worker_cls = f"{__name__}.Worker"
        vllm_config.scheduler_config.async_scheduling = False

    @classmethod
    def get_device_total_memory(cls, *_):
        return 80 << 30

    def is_sleep_mode_available(self):
        return True

    def is_cumem_allocator_available(self):
        return True


vllm.platforms._current_platform = NoKernels()

from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment  # noqa: E402
from vllm.distributed.weight_transfer import packed_tensor  # noqa: E402
from vllm.model_executor.model_loader import get_model  # noqa: E402
from vllm.v1.engine.async_llm import AsyncLLM  # noqa: E402
from vllm.v1.outputs import LogprobsLists, ModelRunnerOutput  # noqa: E402
from vllm.v1.worker import gpu_worker  # noqa: E402


class Runner:
    """Holds the real model. A reply counts down from the prompt's last token, or takes the highest allowed one."""

    intermediate_tensors = pp_handler = None

    def __init__(self, vllm_config):
        self.vllm_config = vllm_config
        self.requests = {}

    def load_model(self, **_):
        self.model = get_model(vllm_config=self.vllm_config)

    def get_model(self):
        return self.model

    def get_supported_tasks(self):
        return ("generate",)

    def get_kv_cache_layer_configs(self):
        return {}

    def sample(self, step):
        for new in step.scheduled_new_reqs:
            allowed = new.sampling_params.allowed_token_ids
            self.requests[new.req_id] = iter([max(allowed)] if allowed else range(new.prompt_token_ids[-1])[::-1])
        names = [*step.num_scheduled_tokens]
        tokens = np.array([next(self.requests[name]) for name in names]).reshape(-1, 1)
        return ModelRunnerOutput(names, tokens.tolist(), LogprobsLists(tokens, -tokens / 8, np.ones(len(names), int)))

    def nothing(self, *_):
        pass

    on_target_weights_replaced = reset_mm_cache = reset_encoder_cache = get_draft_model = nothing


class Worker(gpu_worker.Worker):
    def init_device(self):
        self.device = torch.device("cpu")
        init_distributed_environment(1, 0, self.distributed_init_method, 0, "gloo")
        ensure_model_parallel_initialized(1, 1)
        self.model_runner = Runner(self.vllm_config)

    def _maybe_get_memory_pool_context(self, tag):
        return nullcontext()

    def execute_model(self, scheduler_output):
        return self.model_runner.sample(scheduler_output)

    def compile_or_warm_up_model(self):
        return gpu_worker.CompilationTimes(0.0, 0.0)

    def nothing(self, *_, **__):
        pass

    _validate_triton = initialize_from_config = sleep = wake_up = shutdown = nothing

    def tensors(self):
        """A digest of each parameter and buffer, also of those that no checkpoint holds."""
        found = [*self.get_model().named_parameters(), *self.get_model().named_buffers()]
        return {name: hashlib.sha256(each.detach().double().numpy().tobytes()).hexdigest() for name, each in found}


class Stream(nullcontext):
    """A CUDA stream or event. A CPU does everything in order, so there is nothing to wait for."""

    def nothing(self, *_):
        pass

    synchronize = record = wait_stream = wait_event = nothing


class Gloo:
    """`PyNcclCommunicator`, over Gloo. The ranks meet through vLLM's own store."""

    disabled = False
    device = torch.device("cpu")

    def __init__(self, group, device):
        self.rank = group.rank
        self._group = ProcessGroupGloo(group.store, group.rank, group.world_size, timedelta(seconds=60))

    def broadcast(self, tensor, src):
        self._group.broadcast(tensor, src).wait()

    def destroy(self):
        self._group = None


def stand_in_for_cuda(patch, folder):
    """Replace what needs a GPU. Engines are forked, so they get the same, and need not import vLLM again."""

    def share(buffer):
        path = tempfile.mkstemp(dir=folder)[1]
        buffer.set_(rebuild(torch.Tensor, path, len(buffer)).copy_(buffer))
        return None, (torch.Tensor, path, len(buffer), *[None] * 4)  # CUDA's too has a class, which needs pickle

    def rebuild(kind, path, size, *_):
        return torch.from_file(path, shared=True, size=size, dtype=torch.uint8)

    def grow_on_cpu(buffer, size, capacity, device, keep, grow=packed_tensor.grow_buffer):
        return grow(buffer, size, capacity, torch.device("cpu"), keep)

    for name in ("current_stream", "device_index", "synchronize", "empty_cache"):
        patch.setattr(torch.accelerator, name, Stream)
    for name in ("stream", "ipc_collect"):
        patch.setattr(torch.cuda, name, Stream)
    patch.setattr(torch, "Event", Stream)
    patch.setattr(torch.Tensor, "record_stream", Stream.nothing)
    patch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    patch.setattr(torch.cuda, "get_device_properties", lambda _: type("Card", (), {"uuid": "the card"}))
    patch.setattr(packed_tensor, "_get_streams", lambda _, count: [Stream()] * count)
    patch.setattr(packed_tensor, "grow_buffer", grow_on_cpu)
    patch.setattr(packed_tensor, "reduce_tensor", share)
    patch.setattr(packed_tensor, "rebuild_cuda_tensor", rebuild)
    patch.setattr("vllm.distributed.device_communicators.pynccl.PyNcclCommunicator", Gloo)
    patch.setattr("vllm.v1.engine.utils.get_mp_context", lambda: multiprocessing.get_context("fork"))
    patch.setattr("vllm.model_executor.models.registry._run_in_subprocess", lambda inspect: inspect())
    patch.setattr(AsyncLLM, "shutdown", partialmethod(AsyncLLM.shutdown, timeout=0))
