"""vLLM's async engine: token ids in, ids and log-probabilities out."""

import asyncio
import itertools
import os
import tempfile
from collections.abc import AsyncIterable, Awaitable, Collection
from contextlib import aclosing
from functools import lru_cache
from pathlib import Path
from typing import Any

import ray
import torch
from vllm import AsyncEngineArgs, SamplingParams
from vllm.config import StructuredOutputsConfig, WeightTransferConfig
from vllm.multimodal.inputs import PlaceholderRange
from vllm.platforms import current_platform
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams
from vllm.v1.engine.async_llm import AsyncLLM

from actors.rollout.engines import vllm_files
from actors.rollout.engines.kv_cache import layer_kinds
from actors.rollout.engines.loopback import LOOPBACK, keep_on_loopback
from actors.rollout.engines.partial_reply import PartialReply
from actors.rollout.engines.protocol import Request
from learner.footprint import kv_cache_bytes
from t2spo_ray.config import Config
from t2spo_ray.errors import ConfigError, ModelError
from t2spo_ray.modeling.policy import is_multimodal, load_policy, meta_policy, text_config
from t2spo_ray.modeling.processor import Processor, why_no_images
from t2spo_ray.modeling.vision import tower_parameters
from t2spo_ray.pictures import Picture
from t2spo_ray.prompt import Prompt
from t2spo_ray.runs.schedule import derive_seed
from t2spo_ray.types import Reply

KEPT_IMAGES = 256
"""A conversation sends its images again at each turn. This many stay decoded."""


def engine_arguments(folder: Path, config: Config, *, blank: bool) -> AsyncEngineArgs:
    """vLLM's arguments for the model in `folder`."""
    rollout = config.rollout
    gpus = max(1, int(rollout.gpus))
    backend = vllm_files.BACKEND if config.transfer == "objects" else config.transfer
    return AsyncEngineArgs(
        model=str(folder),
        load_format="dummy" if blank else "auto",
        dtype=config.model.dtype,
        trust_remote_code=config.model.trust_remote_code,
        max_model_len=rollout.prompt_tokens + rollout.max_reply_tokens,
        max_num_seqs=rollout.concurrency,
        tokenizer_mode="hf",  # its grammars must see the vocabulary that ours do
        structured_outputs_config=StructuredOutputsConfig(backend="xgrammar"),
        generation_config="vllm",  # or the model's own top-p and penalties would apply
        logprobs_mode="processed_logprobs",
        tensor_parallel_size=gpus,
        distributed_executor_backend="uni" if gpus == 1 else "mp",
        weight_transfer_config=WeightTransferConfig(backend=backend),
        worker_extension_cls=f"{vllm_files.__name__}.{vllm_files.Registered.__name__}",
        disable_log_stats=True,
        use_tqdm_on_load=False,
        **({} if why_no_images(folder, config.model) else _image_arguments(config)),
        **(_gpu_arguments(folder, config) if rollout.gpus else _cpu_arguments(folder, config)),
    )


def _image_arguments(config: Config) -> dict[str, object]:
    return {
        "mm_processor_kwargs": config.model.processor,
        "limit_mm_per_prompt": {"image": config.rollout.prompt_tokens, "video": 0},
        "skip_mm_profiling": not config.rollout.gpus,
    }


def _cpu_arguments(folder: Path, config: Config) -> dict[str, object]:
    kinds = layer_kinds(text_config(folder, trust=config.model.trust_remote_code))
    return {
        "enforce_eager": not config.rollout.vllm.cpu_compile,
        # A seeded request whose prompt is split into chunks crashes the CPU engine: it rewinds the request's generator
        # with a call that only CUDA's has.
        "enable_chunked_prefill": False,
        "enable_prefix_caching": "linear_attention" not in kinds,  # a recurrent layer's is filled chunk by chunk
    }


def _gpu_arguments(folder: Path, config: Config) -> dict[str, object]:
    vllm = config.rollout.vllm
    batch = max(vllm.max_num_batched_tokens, config.rollout.concurrency)
    largest = min(vllm.max_cudagraph_capture_size, batch)
    # vLLM's own sizes go up in steps of 16, which would be over a hundred graphs. A step is padded to the next size.
    sizes = [1, 2, 4, *range(8, 128, 8), *range(128, 512, 32), *range(512, largest, 128)]
    graphs = {"cudagraph_capture_sizes": [*(size for size in sizes if size < largest), largest]}
    return ({} if vllm.enforce_eager else graphs) | {
        "enforce_eager": vllm.enforce_eager,
        "enable_prefix_caching": True,
        "gpu_memory_utilization": config.rollout.gpu_memory_share,
        "max_num_batched_tokens": batch,
        "enable_sleep_mode": config.run.shared_gpu,
        "kv_cache_memory_bytes": _fixed_kv_cache(folder, config) if config.rollout.gpus < 1 else None,
    }


def _fixed_kv_cache(folder: Path, config: Config) -> int:
    """The KV cache's size on a GPU that other processes use too.

    vLLM would size it by how far the GPU's free memory fell while it started, and so count their memory as its own.
    """
    parameters = meta_policy(folder, trust=config.model.trust_remote_code).num_parameters()
    parameters += tower_parameters(folder, config.model)
    return int(kv_cache_bytes(parameters, config, current_platform.get_device_total_memory()))


def _set_environment(config: Config) -> None:
    """Set the variables that vLLM's processes read."""
    # One engine is on one machine, so only a transfer over NCCL can need another interface.
    os.environ.update(VLLM_HOST_IP=LOOPBACK, VLLM_WORKER_MULTIPROC_METHOD="spawn")
    keep_on_loopback("GLOO")
    if config.transfer != "nccl" or ray.util.get_node_ip_address() == LOOPBACK:
        keep_on_loopback("NCCL")
    if config.transfer == "ipc":  # CUDA's handles reach vLLM's process pickled, over a local socket
        os.environ["VLLM_ALLOW_INSECURE_SERIALIZATION"] = "1"
    if config.rollout.gpus and not config.rollout.threads:
        # Left unset, vLLM loads with many threads and serves with one. Idle OpenMP threads would slow its steps.
        os.environ.pop("OMP_NUM_THREADS", None)
    if not config.rollout.gpus:
        os.environ["VLLM_CPU_KVCACHE_SPACE"] = str(config.rollout.vllm.cpu_cache_gib)
        os.environ["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"
        os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"


class VllmEngine:
    """An `UpdatableEngine` and a `WeightReceiver` on vLLM."""

    def __init__(self, folder: Path, stop_ids: Collection[int], config: Config, *, blank: bool = False) -> None:
        gpus = config.rollout.gpus
        if current_platform.is_cpu() == bool(gpus):
            raise ConfigError(
                f"rollout.gpus is {gpus:g}, but the installed vLLM is {'not ' * (not gpus)}a CPU "
                "build. Change rollout.gpus, install the other build, or set rollout.engine=transformers"
            )
        self._stop_ids = stop_ids
        self._max_tokens = config.rollout.max_reply_tokens
        self._request_ids = map(str, itertools.count())
        self._asleep = False
        self._pixels = lru_cache(KEPT_IMAGES)(Picture.image)
        _set_environment(config)
        trust = config.model.trust_remote_code
        tokenizer = str(folder)
        self._processor = None if why_no_images(folder, config.model) else Processor(folder, config.model)
        if is_multimodal(folder, trust=trust) and not self._processor:  # vLLM must build the language model alone
            self._unwrapped = tempfile.TemporaryDirectory()
            text = text_config(folder, trust=trust) if blank else load_policy(folder, "cpu", trust=trust)
            folder = Path(self._unwrapped.name)
            text.save_pretrained(folder)
        arguments = engine_arguments(folder, config, blank=blank)
        arguments.tokenizer = tokenizer
        self._llm = AsyncLLM.from_engine_args(arguments)

    async def generate(self, request: Request) -> Reply:
        """The reply to a request: one call for free text, and among choices one for each unforced token.

        The prefix cache serves the repeated calls. vLLM does not report a grammar's masks, which the learner needs,
        so `PartialReply` finds them again from the sampled tokens.
        """
        partial = PartialReply(request, self._stop_ids, self._max_tokens)
        while not partial.done:
            sampling = SamplingParams(
                temperature=request.temperature,
                seed=derive_seed(request.seed, len(partial.ids)),
                max_tokens=1 if request.choices else partial.max_tokens - len(partial.ids),
                allowed_token_ids=partial.options if request.choices else None,
                structured_outputs=request.grammar and StructuredOutputsParams(structural_tag=request.grammar.source),
                stop_token_ids=list(self._stop_ids),
                ignore_eos=True,  # only those end a reply
                logprobs=0,
                detokenize=False,
                skip_clone=True,  # or vLLM would make a deep copy
                output_kind=RequestOutputKind.DELTA if request.stop else RequestOutputKind.FINAL_ONLY,
            )
            # With a `type`, vLLM takes the ids as they are. Without, it would render them on another thread.
            ids = {"prompt_token_ids": request.prompt.ids.tolist() + partial.ids}
            prompt = {"type": "token"} | await self._images(request.prompt) | ids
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
        await self._unless_dead(self._llm.sleep(level=1))
        self._asleep = True

    async def pause(self) -> None:
        """Be ready for weights: awake, idle, and with an empty prefix cache."""
        if self._asleep:
            await self._unless_dead(self._llm.wake_up())
            self._asleep = False
        await self._unless_dead(self._llm.pause_generation(mode="wait", clear_cache=True))

    async def transfer(self, method: str, arguments: dict[str, Any]) -> None:
        """Run one step of vLLM's weight transfer, in each of its workers."""
        await self._unless_dead(self._llm.collective_rpc(method, kwargs=arguments))

    async def resume(self) -> None:
        await self._unless_dead(self._llm.resume_generation())

    def close(self) -> None:
        self._llm.shutdown()

    async def _images(self, prompt: Prompt) -> dict[str, Any]:
        """The part of a request that has the prompt's images, at the places that we gave them.

        vLLM's processor gets the images alone. Given our ids, it would expand their placeholders a second time.
        """
        if not (prompt.images and self._processor):
            return {}
        pictures = [span.image for span in prompt.images]
        alone = {
            "prompt": self._processor.mark * len(pictures),
            "multi_modal_data": {"image": [*map(self._pixels, pictures)]},
            "multi_modal_uuids": {"image": [picture.key for picture in pictures]},
        }
        (rendered,) = await self._llm.renderer.render_cmpl_async([alone])
        is_image = torch.tensor(prompt.ids == self._processor.placeholder)
        places = [
            PlaceholderRange(each.start, each.end - each.start, is_image[each.start : each.end])
            for each in prompt.images
        ]
        if [each.get_num_embeds() for each in places] != [
            each.get_num_embeds() for each in rendered["mm_placeholders"]["image"]
        ]:
            raise ModelError("vLLM gives an image other tokens than transformers does. Change model.processor")
        return rendered | {"mm_placeholders": {"image": places}}

    async def _unless_dead(self, call: Awaitable[object]) -> None:
        """Wait for a call to vLLM's process. If that dies meanwhile, vLLM would neither answer nor raise."""
        waiting = asyncio.ensure_future(call)
        try:
            while not waiting.done():
                await asyncio.wait([waiting], timeout=1)
                if self._llm.errored:
                    raise self._llm.dead_error
            waiting.result()
        finally:
            waiting.cancel()
