"""The CPU time of a rollout actor: our loop, the tokenizer, the games, and vLLM's front end.

vLLM's core and its GPU are another process. Here a stand-in takes its place, and repeats the script's replies.
"""

import asyncio
import gc
import pickle
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np

from tests.vllm import no_gpu  # noqa: F401  # isort: skip

from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, EngineCoreRequest, FinishReason
from vllm.v1.engine.core_client import EngineCoreClient
from vllm.v1.outputs import LogprobsLists
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

from actors.rollout.engines import make_engine
from actors.rollout.loop import RolloutLoop, run_to_end
from actors.rollout.policies import ModelPolicy
from benchmarks.estimate.h100 import Engine, Model, Stream
from envs import EnvSpec
from t2spo_ray.config import Config
from t2spo_ray.modeling.chat import Chat
from t2spo_ray.runs.schedule import derive_seed
from t2spo_ray.types import Episode, steps_of


class Core:
    """What `AsyncLLM` uses of its client to the core. Messages are encoded and decoded, but cross no socket."""

    resources = SimpleNamespace(engine_dead=False, stop_requested=True)

    def __init__(self, episodes: list[Episode], config: Config) -> None:
        self.seconds = 0.0
        """The CPU time that is not the actor's."""
        self._engine = Engine(Model.of(config), config.rollout.vllm.max_num_batched_tokens)
        self._replies = {
            derive_seed(derive_seed(episode.assignment.seed, at), 0): step.reply.ids.tolist()
            for episode in episodes
            for at, step in enumerate(episode.steps)
        }
        self._asked = asyncio.Event()
        self._encoder = MsgpackEncoder()
        self._decoder = MsgpackDecoder(EngineCoreOutputs)

    async def get_supported_tasks_async(self) -> tuple[str]:
        return ("generate",)

    async def add_request_async(self, request: EngineCoreRequest) -> None:
        self._encoder.encode(request)
        seed = request.sampling_params.seed
        stream = Stream((request.request_id, seed), request.prompt_token_ids, len(self._replies[seed]))
        self._engine.waiting.append(stream)
        self._asked.set()

    async def get_output_async(self) -> EngineCoreOutputs:
        await asyncio.sleep(0)
        while not (self._engine.running or self._engine.waiting):
            self._asked.clear()
            await self._asked.wait()
        with self._not_counted():
            message = self._encoder.encode(self._step())
        return self._decoder.decode(message)

    def shutdown(self, timeout: float | None) -> None:
        pass

    def _step(self) -> EngineCoreOutputs:
        outputs = []
        for stream in self._engine.step():
            name, seed = stream.name
            ending = FinishReason.STOP if stream.sampled == stream.length else None
            outputs.append(EngineCoreOutput(name, [self._replies[seed][stream.sampled - 1]], finish_reason=ending))
        tokens = np.array([each.new_token_ids for each in outputs], np.int32)
        ones = np.ones(len(tokens), np.int32)
        logprobs = LogprobsLists(tokens, -ones[:, None].astype(np.float32), ones, [*range(len(tokens))])
        return EngineCoreOutputs(outputs=outputs, packed_logprobs=logprobs)

    @contextmanager
    def _not_counted(self) -> Iterator[None]:
        began = time.thread_time()
        yield
        self.seconds += time.thread_time() - began


def cpu_seconds(folder: Path, spec: EnvSpec, config: Config, episodes: list[Episode]) -> float:
    """The CPU time that playing these episodes takes, from empty caches to the pickled result."""
    core = Core(episodes, config)
    chat = Chat.load(folder, config)
    with patch.object(EngineCoreClient, "make_async_mp_client", return_value=core):
        engine = make_engine(folder, chat.stop_ids, config, blank=True)
    with closing(engine), closing(RolloutLoop(ModelPolicy(engine, chat, config), spec, config)) as loop:
        gc.freeze()  # as `RolloutActor.start` does
        began = time.process_time()
        played = run_to_end(loop.collect([episode.assignment for episode in episodes]))
        pickle.dumps(played)
        seconds = time.process_time() - began - core.seconds
    for ours, scripted in zip(steps_of(played), steps_of(episodes), strict=True):
        assert np.array_equal(ours.prompt, scripted.prompt) and not ours.malformed, "the script was not followed"
    return seconds
