"""A backend for vLLM's weight transfer that reads each bucket from a file. It runs in vLLM's worker processes."""

from pathlib import Path
from typing import Any

import safetensors.torch
from vllm.distributed.weight_transfer import WeightTransferEngine, WeightTransferEngineFactory

from actors.rollout.engines.vllm_cpu import finish_reload, start_reload

BACKEND = "t2spo-files"


class FileTransfer(WeightTransferEngine):
    """vLLM's receiving end for buckets in safetensors files."""

    def init_transfer_engine(self, init_info: object) -> None:
        pass

    def start_weight_update(self) -> None:
        start_reload(self.model)

    def update_weights(self, update_info: dict[str, Any]) -> None:
        """Receive a bucket. The base class would then wait for an accelerator, which a CPU lacks."""
        self.receive_weights(update_info)

    def receive_weights(self, update_info: dict[str, Any]) -> None:
        # Not mapped: vLLM keeps a tensor until the rest of its layer has come, and the file is written again.
        self.model.load_weights(safetensors.torch.load(Path(update_info["path"]).read_bytes()).items())

    def finish_weight_update(self) -> None:
        finish_reload(self.model, self.model_config, self.device)

    def shutdown(self) -> None:
        pass


class Registered:
    """An empty worker extension. vLLM imports it before it loads the model, and so runs the line below."""


WeightTransferEngineFactory.register_engine(BACKEND, FileTransfer)
