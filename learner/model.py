"""The model under training, full or LoRA, and the frozen reference that it started as."""

import copy
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from learner.activations import can_recompute_gates, recompute_blocks, recompute_gates
from learner.batching import Row, plan_microbatches
from learner.compiling import compile_blocks
from learner.footprint import Footprint
from learner.head import FusedHead
from learner.logprobs import ForwardPass
from learner.precision import MasterWeights, cast_parameters
from learner.ranks import Ranks, full_tensor, reduce_in_next_backward, reshard_now
from t2spo_ray.config import Config
from t2spo_ray.modeling.hub import loading
from t2spo_ray.modeling.packing import enable_packing
from t2spo_ray.modeling.policy import Weights, load_policy

ADAPTER = "default"
USABLE_MEMORY = 0.8
"""The share of a GPU that the learner counts on."""


class TrainableModel:
    """A model set up for training: with its adapters, sharded over the ranks, and with a reference if asked.

    A `new_head` is trained whole, also beside adapters. `has_critic` says that a second model shares the device.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        settings: Config,
        ranks: Ranks,
        *,
        keep_reference: bool,
        new_head: nn.Module | None = None,
        has_critic: bool = False,
    ) -> None:
        config, dtype = settings.learner, getattr(torch, settings.model.dtype)
        self._lora, self._ranks, self.device = config.lora.rank > 0, ranks, ranks.device
        self._budget, self._trust = config.microbatch_tokens, settings.model.trust_remote_code
        head = FusedHead.compiled() if config.compile else FusedHead()
        self.forward = ForwardPass(ranks.device, dtype, settings.model.packing and enable_packing(model), head)
        recompute, self._reshards = ranks.broadcast(_savings_needed(model, settings, ranks.device, has_critic))
        self._frozen, self._masters = None, None
        if keep_reference and not self._lora:
            cast_parameters(frozen := copy.deepcopy(model).requires_grad_(False), dtype)
            self._frozen = ranks.shard(frozen, dtype, reshard=self._reshards)
        self._base = model
        if self._lora:
            from peft import LoraConfig, get_peft_model

            adapters = LoraConfig(
                r=config.lora.rank,
                lora_alpha=config.lora.alpha,
                target_modules=_linear_layers(model),
                task_type="CAUSAL_LM",
            )
            model = get_peft_model(model, adapters)
        self.model = model.eval()
        if new_head:
            new_head.requires_grad_(True)
        if recompute:
            recompute_blocks(model)
        elif can_recompute_gates(self._base.config, settings):
            recompute_gates(model)
        ranks.shard(model, dtype, reshard=self._reshards)
        if dtype != torch.float32 and ranks.size == 1 and not self._lora:
            self._masters = MasterWeights(model, dtype)
        if config.compile:
            for each in [self._base] if self._frozen is None else [self._base, self._frozen]:
                compile_blocks(each)
        self.named = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        self.named = self._masters.named if self._masters else self.named
        self.parameters = [*self.named.values()]

    def microbatches(self, rows: Sequence[Row], chosen: Sequence[int]) -> Iterator[tuple[list[int], bool]]:
        """This rank's micro-batches of the chosen rows, each with whether it is real. There is always at least one.

        Every pass gathers weights from all ranks, so a rank with less to do runs dummy ones, whose loss must be
        zeroed.
        """
        parts = plan_microbatches(rows, chosen, self._budget, self._ranks.size, self.forward.packed)
        mine = parts[self._ranks.rank]
        for turn in range(turns := max(1, *map(len, parts))):
            reduce_in_next_backward(self.model, self._reshards or turn == turns - 1)
            yield (mine[turn], True) if turn < len(mine) else ([0], False)
        for each in [self.model] if self._frozen is None else [self.model, self._frozen]:
            reshard_now(each)

    def refresh(self) -> None:
        """Let the next pass see a change to `parameters`."""
        if self._masters:
            self._masters.refresh()

    @contextmanager
    def reference(self) -> Iterator[nn.Module]:
        """A context that gives the starting policy: a frozen copy, or the model with its adapters scaled to 0.

        peft's own switch would freeze the adapters, which FSDP2 then remembers.
        """
        adapted = [layer for layer in self.model.modules() if hasattr(layer, "lora_A")]
        try:
            for layer in adapted:
                layer.set_scale(ADAPTER, 0)
            yield self.model if self._frozen is None else self._frozen
        finally:
            for layer in adapted:
                layer.set_scale(ADAPTER, 1)

    def shapes(self) -> dict[str, torch.Size]:
        """The shape of each tensor that `weights` yields."""
        return {name: parameter.shape for name, parameter, _ in self._served()}

    def weights(self, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        """The whole weights, one at a time. Adapters are merged into a copy, so that the base never drifts."""
        for name, parameter, layer in self._served():
            weight = full_tensor(self._masters.named[name] if self._masters and dtype != parameter.dtype else parameter)
            if layer is not None:
                delta = full_tensor(layer.lora_B[ADAPTER].weight) @ full_tensor(layer.lora_A[ADAPTER].weight)
                weight = weight + (delta.T if layer.fan_in_fan_out else delta) * layer.scaling[ADAPTER]
            yield name, weight.to(dtype)

    def save(self, folder: Path | None, base: str | None = None) -> None:
        """Write a Hugging Face model, or with LoRA a peft adapter to `base`. Only the main rank gives a folder."""
        state = self.trained()
        if folder and self._lora:
            self.model.peft_config[ADAPTER].base_model_name_or_path = base
            self.model.save_pretrained(folder, state_dict=state, save_embedding_layers=False)
        elif folder:
            kept = self.model.state_dict()
            buffers = {name: buffer.cpu() for name, buffer in self.model.named_buffers() if name in kept}
            self.model.save_pretrained(folder, state_dict=state | buffers)
            self.model.config.dtype = torch.float32  # transformers notes the working weights' type
            self.model.config.save_pretrained(folder)

    def trained(self) -> Weights:
        """The weights that training changes, on rank 0's CPU. Other ranks get nothing."""
        gathered = ((name, full_tensor(parameter)) for name, parameter in self.named.items())
        return {name: weight.cpu() for name, weight in gathered if self._ranks.is_main}

    @torch.no_grad()
    def assign(self, saved: Weights) -> None:
        """Set the trained weights to the main rank's `saved`."""
        for name, parameter in self.named.items():
            parameter.copy_(self._ranks.shard_like(parameter, saved[name] if self._ranks.is_main else None))
        self.refresh()

    def restore(self, folder: Path | None) -> None:
        """Read what `save` wrote. Only the main rank gives a folder."""
        saved: Weights = {}
        if folder and self._lora:
            from peft import load_peft_weights

            with loading("run.dir", folder):
                adapters = load_peft_weights(str(folder), device="cpu")
            saved = {name.replace(".weight", f".{ADAPTER}.weight"): value for name, value in adapters.items()}
        elif folder:
            saved = dict(load_policy(folder, "cpu", key="run.dir", trust=self._trust).named_parameters())
        self.assign(saved)

    def save_merged(self, folder: Path) -> None:
        """Write a whole Hugging Face model, from one rank. With LoRA, training cannot go on afterwards."""
        if self._lora:
            self.model.merge_and_unload().save_pretrained(folder)
        else:
            self.save(folder)

    def _served(self) -> Iterator[tuple[str, Tensor, Any]]:
        for name, parameter in self._base.named_parameters():
            if ".lora_" not in name:
                owner, _, kind = name.partition(".base_layer.")
                layer = self._base.get_submodule(owner) if kind == "weight" else None
                yield name.replace(".base_layer.", "."), parameter, layer


def _linear_layers(model: PreTrainedModel) -> str:
    """A pattern for the linear layers but the head. peft's `all-linear` also takes fused experts, which are none."""
    head = model.get_output_embeddings()
    names = [
        name for name, layer in model.named_modules() if isinstance(layer, (nn.Linear, Conv1D)) and layer is not head
    ]
    return "|".join(sorted({re.sub(r"\b\d+\b", r"\\d+", re.escape(name)) for name in names}))


def _savings_needed(
    model: PreTrainedModel, config: Config, device: torch.device, has_critic: bool
) -> tuple[bool, bool]:
    """Whether to recompute activations, and whether to reshard weights: as configured, or else as memory requires."""
    recompute, reshard = config.learner.recompute, config.learner.reshard
    if device.type != "cuda":
        return bool(recompute), bool(reshard)
    needs = Footprint.of(model.num_parameters(), model.config, config, has_critic=has_critic)
    free = USABLE_MEMORY * torch.cuda.get_device_properties(device).total_memory - needs.state
    recompute = needs.activations > free if recompute is None else recompute
    free -= needs.recomputed if recompute else needs.activations
    return recompute, needs.gathered > free if reshard is None else reshard
