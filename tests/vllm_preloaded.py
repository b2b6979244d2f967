"""What a fork server imports, so that an engine's process which is forked from it starts in seconds."""

import gc
import sys
from importlib.util import find_spec
from unittest.mock import MagicMock

import vllm.model_executor.models.llama
import vllm.v1.engine.core
import vllm.v1.worker.cpu_worker  # noqa: F401
from vllm.v1.engine.async_llm import AsyncLLM  # noqa: F401

if not find_spec("torchvision"):  # vLLM imports these beside Qwen3.5, and never calls them for text
    for name in ("qwen2_vl.image_processing", "qwen2_vl.video_processing", "qwen3_vl.video_processing"):
        sys.modules[f"transformers.models.{name}_{name.partition('.')[0]}"] = MagicMock()

gc.freeze()  # vLLM collects garbage many times as it starts
