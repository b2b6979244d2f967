"""vLLM's async engine: token ids in, ids and log-probabilities out."""

import itertools
import os
import socket
import tempfile
from collections.abc import AsyncIterable, Collection
from contextlib import aclosing
from pathlib import Path
from typing import Any

import torch
from vllm import AsyncEngineArgs, SamplingParams
from vllm.config import WeightTransferConfig
from vllm.platforms import current_platform
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.async_llm import AsyncLLM

from actors.rollout.engines import vllm_files
from actors.rollout.engines.partial_reply import PartialReply
from actors.rollout.engines.protocol import Request
from t2spo_ray.config import Config
from t2spo_ray.errors import ConfigError
from t2spo_ray.runs.schedule import derive_seed
from t2spo_ray.types import Reply


def gpu_arguments(config: Config) -> dict[str, object]:
    """vLLM's arguments that are only for a GPU."""
    rollout, vllm = config.rollout, config.rollout.vllm
    batch = max(vllm.max_num_batched_tokens, rollout.concurrency)
    largest = min(vllm.max_cudagraph_capture_size, batch)
    # vLLM's own sizes go up in steps of 16, which would be over a hundred graphs. A step is padded to the next size.
    sizes = [1, 2, 4, *range(8, 128, 8), *range(128, 512, 32), *range(512, largest, 128)]
    graphs = {"cudagraph_capture_sizes": [*(size for size in sizes if size < largest), largest]}
    return ({} if vllm.enforce_eager else graphs) | {
        "enforce_eager": vllm.enforce_eager,
        "gpu_memory_utilization": rollout.gpu_memory_share,
        "max_num_batched_tokens": batch,
        "enable_sleep_mode": config.run.shared_gpu,
    }


class VllmEngine:
    """An `UpdatableEngine` and a `WeightReceiver` on vLLM."""

    def __init__(self, folder: Path, stop_ids: Collection[int], config: Config) -> None:
        rollout = config.rollout
        self._stop_ids, self._max_tokens = stop_ids, rollout.max_reply_tokens
        self._request_ids, self._asleep = map(str, itertools.count()), False
        if current_platform.is_cpu() == bool(rollout.gpus):
            raise ConfigError(
                f"rollout.gpus is {rollout.gpus:g}, but the installed vLLM is {'not ' * (not rollout.gpus)}a CPU "
                "build. Change rollout.gpus, install the other build, or set rollout.engine=transformers"
            )
        # One engine is on one machine, so its sockets need no other interface.
        os.environ.update(VLLM_HOST_IP="127.0.0.1", VLLM_WORKER_MULTIPROC_METHOD="spawn")
        for library in ("GLOO",) if config.transfer == "nccl" else ("GLOO", "NCCL"):
            os.environ.setdefault(f"{library}_SOCKET_IFNAME", socket.if_indextoname(1))
        if config.transfer == "ipc":  # CUDA's handles reach vLLM's process pickled, over a local socket
            os.environ["VLLM_ALLOW_INSECURE_SERIALIZATION"] = "1"
        if current_platform.is_cpu():
            os.environ["VLLM_CPU_KVCACHE_SPACE"] = str(rollout.vllm.cpu_cache_gib)
            os.environ["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"
            os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())
            os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
            # A seeded request whose prompt is split into chunks crashes the CPU engine: it rewinds the
            # request's generator with a call that only CUDA's has.
            hardware: dict[str, object] = {"enforce_eager": True, "enable_chunked_prefill": False}
        else:
            hardware = gpu_arguments(config)
        gpus = max(1, int(rollout.gpus))
        backend = vllm_files.BACKEND if config.transfer == "objects" else config.transfer
        arguments = AsyncEngineArgs(
            model=str(folder),
            dtype=config.model.dtype,
            trust_remote_code=config.model.trust_remote_code,
            max_model_len=rollout.max_prompt_tokens + rollout.max_reply_tokens,
            max_num_seqs=rollout.concurrency,
            skip_tokenizer_init=True,
            generation_config="vllm",  # or the model's own top-p and penalties would apply
            logprobs_mode="processed_logprobs",
            enable_prefix_caching=True,
            tensor_parallel_size=gpus,
            distributed_executor_backend="uni" if gpus == 1 else "mp",
            weight_transfer_config=WeightTransferConfig(backend=backend),
            worker_extension_cls=f"{vllm_files.__name__}.{vllm_files.Registered.__name__}",
            disable_log_stats=True,
            use_tqdm_on_load=False,
            **hardware,
        )
        self._llm = AsyncLLM.from_engine_args(arguments)

    async def generate(self, request: Request) -> Reply:
        """The reply to a request: one call for free text, and under a constraint one for each unforced token.

        vLLM's structured outputs do not report their token mask, which the learner needs. The prefix cache serves
        the repeated calls.
        """
        partial = PartialReply(request, self._stop_ids, self._max_tokens)
        while not partial.done:
            sampling = SamplingParams(
                temperature=request.temperature,
                seed=derive_seed(request.seed, len(partial.ids)),
                max_tokens=1 if partial.options else partial.max_tokens - len(partial.ids),
                allowed_token_ids=partial.options,
                stop_token_ids=list(self._stop_ids),
                logprobs=0,
                detokenize=False,
                output_kind=RequestOutputKind.DELTA if request.stop else RequestOutputKind.FINAL_ONLY,
            )
            prompt = {"prompt_token_ids": request.prompt.tolist() + partial.ids}
            async with aclosing(self._llm.generate(prompt, sampling, next(self._request_ids))) as results:
                async for result in results:
                    (output,) = result.outputs
                    if output.finish_reason not in ("stop", "length", None):
                        raise RuntimeError(f"vLLM ended a request with {output.finish_reason!r}")
                    for token, logprobs in zip(output.token_ids, output.logprobs, strict=True):
                        if not partial.done:
                            partial.add(token, logprobs[token].logprob)
                    if partial.done and not output.finish_reason:
                        break  # at a stop string; closing the results aborts the request
        return partial.reply()

    async def load(self, buckets: AsyncIterable[bytes]) -> None:
        await self.pause()
        await self.transfer("start_weight_update", {})
        with tempfile.NamedTemporaryFile(suffix=".safetensors") as file:
            async for bucket in buckets:
                Path(file.name).write_bytes(bucket)
                await self.transfer("update_weights", {"update_info": {"path": file.name}})
        await self.transfer("finish_weight_update", {})
        await self.resume()

    async def sleep(self) -> None:
        await self._llm.sleep(level=1)
        self._asleep = True

    async def pause(self) -> None:
        """Be ready for weights: awake, idle, and with an empty prefix cache."""
        if self._asleep:
            await self._llm.wake_up()
            self._asleep = False
        await self._llm.pause_generation(mode="wait", clear_cache=True)

    async def transfer(self, method: str, arguments: dict[str, Any]) -> None:
        """Run one step of vLLM's weight transfer, in each of its workers."""
        await self._llm.collective_rpc(method, kwargs=arguments)

    async def resume(self) -> None:
        await self._llm.resume_generation()

    def close(self) -> None:
        self._llm.shutdown()
