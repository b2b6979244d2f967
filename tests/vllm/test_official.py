"""Our engine and sender against the vLLM that the `vllm` extra installs. `scripts/test-vllm` runs these."""

import asyncio
import gc
import os
import sys
import tomllib
from concurrent import futures
from contextlib import closing
from importlib import metadata
from types import ModuleType, SimpleNamespace

import numpy as np
import psutil
import pytest

if not any(metadata.distributions(name="vllm")):
    pytest.skip("the official vLLM is not installed", allow_module_level=True)

from t2spo_ray.prompt import Prompt

from tests.vllm import no_gpu  # isort: skip

import ray
import torch
from vllm.distributed.weight_transfer import packed_tensor
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability

from actors.rollout.engines import Request, make_engine
from actors.rollout.engines.support import require_vllm
from actors.rollout.engines.vllm_engine import _set_environment, engine_arguments
from actors.workers.weight_sender import WeightSender
from t2spo_ray.modeling.call_formats import HERMES
from t2spo_ray.modeling.chat import Chat
from t2spo_ray.modeling.grammar import GrammarCompiler, Matcher, calls_format, unpack_mask
from tests.chats import call
from tests.commands import ROOT
from tests.families import FAMILIES, VOCABULARY, write_model
from tests.helpers import Learner, buckets, small
from tests.learner.test_ranks import join_two_ranks
from tests.learner.test_vision import prompts_of
from tests.seeing import SEEING, write_seeing

pytestmark = pytest.mark.slow
APART = ["rollout.gpus=1", "learner.gpus=1"]
SHARED = ["rollout.gpus=0.4", "learner.gpus=0.4", "run.shared_gpu=true"]


@pytest.fixture(autouse=True)
def one_machine(monkeypatch, tmp_path):
    """No GPU, and Ray's calls as futures, so that the engines need no actors. `test_broken_push.py` has real ones."""

    def wait(calls, timeout):
        return tuple(map(list, futures.wait(calls, timeout, futures.FIRST_COMPLETED)))

    no_gpu.stand_in_for_cuda(monkeypatch, tmp_path)
    monkeypatch.setattr(ray, "wait", wait)
    monkeypatch.setattr(ray, "get", lambda calls, timeout: [call.result(timeout) for call in calls])
    monkeypatch.setattr(ray.util, "get_node_ip_address", lambda: "127.0.0.1")
    before = dict(os.environ)
    gc.freeze()  # vLLM collects garbage many times as it starts
    yield
    gc.unfreeze()
    os.environ.clear()
    os.environ.update(before)


def settings(*options):
    return small("rollout.engine=vllm", "model.dtype=bfloat16", "learner.bucket_mib=1", *options)


def handle(engine):
    """What the sender uses of a rollout actor."""
    loop = asyncio.get_running_loop()

    def remote(method, arguments):
        return asyncio.run_coroutine_threadsafe(engine.transfer(method, arguments), loop)

    return SimpleNamespace(transfer=SimpleNamespace(remote=remote), engine=engine)


async def push(sender, workers):
    for worker in workers:
        await worker.engine.pause()
    assert await asyncio.to_thread(sender.push, workers) is None
    for worker in workers:
        await worker.engine.resume()


async def tensors(engine):
    (found,) = await engine._llm.collective_rpc("tensors")
    return found


async def tensors_in(folder, config):
    """What vLLM holds once it has read a folder by itself."""
    with closing(make_engine(folder, [0], config)) as engine:
        return await tensors(engine)


def test_the_installed_release_is_admitted():
    require_vllm(settings())
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert extras["vllm"] == [f"vllm=={metadata.version('vllm')}"]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_blank_model_ends_with_the_values_that_vllm_reads_from_the_checkpoint(tmp_path, family):
    write_model(family, tmp_path)
    config = settings(*APART)

    async def check():
        expected = await tensors_in(tmp_path, config)
        with closing(make_engine(tmp_path, [0], config, blank=True)) as engine:
            assert await tensors(engine) != expected
            await push(WeightSender(Learner(tmp_path, config), config), [handle(engine)])
            assert await tensors(engine) == expected

    asyncio.run(check())


@pytest.mark.parametrize("family", SEEING)
def test_a_seeing_model_gets_all_its_weights_and_takes_our_images(tmp_path, family):
    folder = tmp_path / "start"
    write_seeing(family, folder)
    config = settings(*APART)
    learner = Learner(folder, config)
    learner.policy.save_merged(tmp_path / "merged")

    async def check():
        expected = await tensors_in(tmp_path / "merged", config)
        with closing(make_engine(folder, [0], config, blank=True)) as engine:
            await push(WeightSender(learner, config), [handle(engine)])
            for prompt in prompts_of(folder, config):
                assert len((await engine.generate(Request(prompt, 1.0, 0, max_tokens=1))).ids) == 1
            assert await tensors(engine) == expected

    asyncio.run(check())


@pytest.mark.parametrize(
    ("transfer", "options", "count"),
    [("nccl", APART, 2), ("ipc", SHARED, 1), ("objects", [*SHARED, "rollout.transfer=objects"], 1)],
)
def test_each_transfer_brings_merged_adapters_again_and_again_and_listens_only_on_loopback(
    tmp_path, monkeypatch, transfer, options, count
):
    def share(tensor, plain=packed_tensor.reduce_tensor):
        allocators.append(torch._C._accelerator_getAllocatorSettings())
        return plain(tensor)

    allocators = []
    monkeypatch.setattr(packed_tensor, "reduce_tensor", share)
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "max_split_size_mb:64,expandable_segments:True")
    write_model("Qwen2.5", tmp_path / "start", vocab_size=10_000)  # its embedding is larger than a bucket
    config = settings(*options, "learner.lora.rank=2")
    assert config.transfer == transfer
    learner = Learner(tmp_path / "start", config)
    sender = WeightSender(learner, config)

    async def send(workers):
        for adapter in learner.policy.parameters:
            adapter.data.normal_(std=0.1)
        if config.run.shared_gpu:
            await workers[0].engine.sleep()
        await (workers[0].engine.load(buckets(learner)) if transfer == "objects" else push(sender, workers))

    async def check():
        workers = [handle(make_engine(tmp_path / "start", [0], config, blank=True)) for _ in range(count)]
        try:
            await send(workers[:1])
            await send(workers)  # with NCCL, a new group
            await send(workers)
            processes = [psutil.Process(), *psutil.Process().children()]
            sockets = [each for process in processes for each in process.net_connections()]
            listening = {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}
            assert listening == {"127.0.0.1"}
            learner.policy.save_merged(tmp_path / "merged")
            expected = await tensors_in(tmp_path / "merged", config)
            for worker in workers:
                assert await tensors(worker.engine) == expected
                assert (await worker.engine.generate(Request(Prompt(np.array([2])), 1.0, 0))).ids.tolist() == [1, 0]
        finally:
            sender.close()
            for worker in workers:
                worker.engine.close()

    asyncio.run(check())
    assert os.environ["NCCL_SOCKET_IFNAME"] == os.environ["GLOO_SOCKET_IFNAME"] == "lo"
    assert allocators == ["max_split_size_mb:64,expandable_segments:False"] * 3 * (transfer == "ipc")


def push_as_rank(rank, folder, config, workers):
    """A rank on a GPU of its own. The second of its three pushes meets a worker that has died."""
    join_two_ranks(rank, folder, "cpu")
    torch.cuda.get_device_properties = lambda _: SimpleNamespace(uuid=f"card {rank}")
    sender = WeightSender(Learner(folder / "start", config), config)
    faults = [
        sender.push([Recording(dies=turn == 1 and at == 1, cards=workers) for at in range(2)]) for turn in range(3)
    ]
    assert [bool(fault) for fault in faults] == [False, rank == 0, False]
    torch.distributed.destroy_process_group()


class Recording:
    """A worker that notes the GPUs for which it is offered the weights."""

    def __init__(self, dies, cards):
        self.transfer, self.dies, self.cards = self, dies, cards

    def remote(self, method, arguments):
        call = futures.Future()
        if method == "update_weights" and (handles := arguments["update_info"]["ipc_handles"]):
            with self.cards.open("a") as file:
                print(*sorted(handles), file=file)
        is_lost = self.dies and method == "update_weights"
        call.set_exception(ray.exceptions.RayError("it died")) if is_lost else call.set_result(None)
        return call


def test_two_ranks_each_share_the_weights_on_their_own_gpu_and_stay_in_step_after_a_fault(tmp_path):
    write_model("Qwen2.5", tmp_path / "start", vocab_size=30_000)  # several buckets
    config = settings(*SHARED, "rollout.workers=2", "learner.ranks=2")
    arguments = tmp_path, config, tmp_path / "cards"
    torch.multiprocessing.start_processes(push_as_rank, arguments, nprocs=2, start_method="fork")
    assert (tmp_path / "cards").read_text().splitlines() == ["card 0 card 1"] * 6


def test_vllm_takes_every_kind_of_request_and_its_replies_are_read(tmp_path):
    write_model("Llama 3", tmp_path)
    prompt = np.array([300, 40], np.int32)
    expected = [
        (Request(Prompt(prompt), 0.0, 2**32 - 1), [*range(39, 15, -1)]),
        (Request(Prompt(prompt), 2.0, 0, max_tokens=2), [39, 38]),
        (Request(Prompt(prompt), 1.0, 0, stop=lambda ids: len(ids) == 3), [39, 38, 37]),
        (Request(Prompt(np.array([9], np.int32)), 1.0, 0), [8, 7]),
        (Request(Prompt(prompt), 1.0, 0, [(1, 7), (2, 3, 7), (2, 380, 7)]), [2, 380, 7]),
    ]

    async def ask():
        with closing(make_engine(tmp_path, [0, 7], settings(*APART), blank=True)) as engine:
            return await asyncio.gather(*(engine.generate(request) for request, _ in expected))

    replies = asyncio.run(ask())
    assert [reply.ids.tolist() for reply in replies] == [ids for _, ids in expected]
    assert replies[1].logprobs.tolist() == [-39 / 8, -38 / 8]


def test_vllm_admits_our_grammars_and_its_masks_are_those_that_the_learner_gets(tmp_path):
    from vllm.sampling_params import SamplingParams, StructuredOutputsParams
    from vllm.tokenizers import cached_tokenizer_from_config
    from vllm.v1.structured_output.backend_types import StructuredOutputOptions
    from vllm.v1.structured_output.backend_xgrammar import XgrammarBackend, validate_xgrammar_grammar
    from xgrammar import allocate_token_bitmask

    write_model("Llama 3", tmp_path)
    chat = Chat.load(tmp_path)
    grammar = GrammarCompiler(chat).compile([calls_format([{"function": {"name": "add"}}], HERMES, several=True)])
    validate_xgrammar_grammar(SamplingParams(structured_outputs=StructuredOutputsParams(structural_tag=grammar.source)))
    config = engine_arguments(tmp_path, settings(*APART), blank=True).create_engine_config()
    backend = XgrammarBackend(config, cached_tokenizer_from_config(config.model_config), VOCABULARY)
    theirs = backend.compile_grammar(StructuredOutputOptions.STRUCTURAL_TAG, grammar.source, {*chat.stop_ids})
    ours, bits = Matcher(grammar), allocate_token_bitmask(1, VOCABULARY)
    for token in chat.encode_reply(call("add", '{"a": "hello"}')):
        theirs.fill_bitmask(bits, 0)
        expected = np.unpackbits(bits.numpy().view(np.uint8), count=VOCABULARY, bitorder="little")
        assert unpack_mask(ours.mask(), VOCABULARY).tolist() == expected.tolist()
        ours.accept(token)
        assert theirs.accept_tokens("", [token])


@pytest.mark.parametrize(
    "options",
    [APART, SHARED, [*APART, "rollout={gpus: 0.5, workers: 2}"], [*APART, "rollout.gpus=2"]],
    ids=["apart", "shared", "two on one", "parallel"],
)
def test_the_cuda_platform_takes_our_arguments_and_its_graphs_cover_steps_with_a_prompt(tmp_path, monkeypatch, options):
    monkeypatch.setitem(sys.modules, "vllm._C_stable_libtorch", ModuleType("kernels"))  # they need the driver
    from vllm.platforms.cuda import NonNvmlCudaPlatform

    class H100(NonNvmlCudaPlatform):
        get_device_capability = classmethod(lambda *_, **__: DeviceCapability(9, 0))
        get_device_name = classmethod(lambda *_: "H100")
        get_device_total_memory = classmethod(lambda *_: 80 << 30)
        device_count = classmethod(lambda _: 2)
        is_cumem_allocator_available = no_gpu.NoKernels.is_cumem_allocator_available

    write_model("Llama 3", tmp_path)
    config = settings(*options, "rollout.vllm.gpu_memory_utilization=0.3")
    monkeypatch.setattr(current_platform, "__class__", H100)
    found = engine_arguments(tmp_path, config, blank=True).create_engine_config()
    sizes = found.compilation_config.cudagraph_capture_sizes
    assert len(sizes) < 50 and max(sizes) == 2048 < found.scheduler_config.max_num_batched_tokens
    assert found.parallel_config.worker_cls == "vllm.v1.worker.gpu_worker.Worker"
    assert found.parallel_config.world_size == max(1, config.rollout.gpus)
    assert found.model_config.enable_sleep_mode == config.run.shared_gpu
    assert found.cache_config.gpu_memory_utilization == config.rollout.gpu_memory_share
    # On a shared GPU, the cache's size must not follow from what other processes take while vLLM starts.
    fixed = found.cache_config.kv_cache_memory_bytes
    assert fixed == (pytest.approx(0.3 * (80 << 30) - 2e9, rel=1e-3) if config.rollout.gpus < 1 else None)


@pytest.mark.parametrize(("options", "threads"), [([], None), (["rollout.threads=3"], "3")])
def test_vllm_chooses_its_own_threads_on_a_gpu_unless_they_are_set(monkeypatch, options, threads):
    monkeypatch.setenv("OMP_NUM_THREADS", threads or "64")  # as the actor sets it
    _set_environment(settings(*APART, *options))
    assert os.environ.get("OMP_NUM_THREADS") == threads
