"""The model under training, full or LoRA, and the frozen reference that it started as."""

import copy
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from learner.activations import (
    blocks,
    can_recompute_gates,
    checkpoint_next_pass,
    enable_gradient_checkpointing,
    recompute_gates,
)
from learner.batching import Row, plan_microbatches
from learner.footprint import Footprint, learner_room, reads_reference
from learner.head import FusedHead
from learner.logprobs import ForwardPass
from learner.precision import MasterWeights, cast_parameters
from learner.ranks import Ranks, full_tensor, reduce_in_next_backward, reshard_now
from learner.shards import own_files, plan_files
from t2spo_ray.config import Config
from t2spo_ray.modeling.hub import loading
from t2spo_ray.modeling.packing import enable_packing
from t2spo_ray.modeling.policy import Weights, as_in_checkpoint, load_policy, model_tensors
from t2spo_ray.modeling.vision import VisionTower, save_whole
from t2spo_ray.runs.store import Store, open_store
from t2spo_ray.types import Needs

ADAPTER = "default"
WEIGHTS = "model.safetensors"


class TrainableModel:
    """A model set up for training: with its adapters, sharded over the ranks, and with a reference if one is read.

    `needs` are the algorithm's. A `new_head`, as a critic has, is trained whole, also beside adapters.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        settings: Config,
        ranks: Ranks,
        needs: Needs,
        tower: VisionTower | None = None,
        *,
        new_head: nn.Module | None = None,
    ) -> None:
        config = settings.learner
        dtype = getattr(torch, settings.model.dtype)
        self.device = ranks.device
        self._settings = settings
        self._ranks = ranks
        self.tower = tower
        self._lora = config.lora.rank > 0
        head = FusedHead.compiled() if config.compile else FusedHead()
        self.forward = ForwardPass(ranks.device, dtype, settings.model.packing and enable_packing(model), head, tower)
        savings = _savings_needed(model, tower, settings, ranks.device, needs)
        self._tokens_kept, self._reshards = ranks.broadcast(savings)
        self._frozen = None
        self._masters = None
        if reads_reference(needs) and not (self._lora or new_head):
            frozen = copy.deepcopy(model).requires_grad_(False)
            cast_parameters(frozen, dtype)
            self._frozen = ranks.shard(frozen, dtype, reshard=self._reshards)
        self._base = model
        if self._lora:
            from peft import LoraConfig, get_peft_model

            # Whole names, since a mixture's routed experts have the same last names as its dense and shared layers.
            targets = {*adapted_layers(model)}
            adapters = LoraConfig(
                r=config.lora.rank,
                lora_alpha=config.lora.alpha,
                target_modules=targets,
                task_type="CAUSAL_LM",
            )
            model = get_peft_model(model, adapters)
            model.peft_config[ADAPTER].target_modules = targets  # peft shortens a long list, and would save that
        self.model = model.eval()
        if new_head:
            new_head.requires_grad_(True)
        if self._tokens_kept < math.inf:
            enable_gradient_checkpointing(model)
        if self._tokens_kept and can_recompute_gates(self._base.config, settings):
            recompute_gates(model)
        ranks.shard(model, dtype, reshard=self._reshards)
        if dtype != torch.float32 and ranks.size == 1 and not self._lora:
            self._masters = MasterWeights(model, dtype)
        if config.compile:  # all blocks share their graphs, so a deep model takes no longer to compile
            for block in blocks(self._base) + (blocks(self._frozen) if self._frozen else []):
                block.forward = torch.compile(block.forward, dynamic=True)
        self.named = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        self.named = self._masters.named if self._masters else self.named
        self.parameters = [*self.named.values()]

    def microbatches(
        self, rows: Sequence[Row], chosen: Sequence[int], forward: ForwardPass | None = None
    ) -> Iterator[tuple[list[int], bool]]:
        """This rank's micro-batches of the chosen rows, each with whether it is real. There is always at least one.

        Every pass gathers weights from all ranks, so a rank with less to do runs dummy ones, whose loss must be
        zeroed. `forward` is that of another model, if the passes are its.
        """
        budget = self._settings.learner.microbatch_tokens
        parts = plan_microbatches(rows, chosen, budget, self._ranks.size, (forward or self.forward).packed)
        turns = max(1, *map(len, parts))
        for turn in range(turns):
            reduce_in_next_backward(self.model, self._reshards or turn == turns - 1)
            groups = [part[turn] if turn < len(part) else [0] for part in parts]
            if 0 < self._tokens_kept < math.inf:  # it is at least the budget, so only a single long row can exceed it
                longest = max(len(rows[index].inputs) for group in groups for index in group)
                checkpoint_next_pass(self.model, longest > self._tokens_kept)
            yield groups[self._ranks.rank], turn < len(parts[self._ranks.rank])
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

    def weights(self, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        """All that an engine needs of the model: whole tensors, one at a time, under the names that it knows."""
        return self._for_engine((name, self._whole(name, each, layer, dtype)) for name, each, layer in self._served())

    def meta_weights(self, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        """What `weights` yields, with shapes and types but no values. It gathers nothing."""
        return self._for_engine(
            (name, torch.empty(each.shape, dtype=_sent_type(each, dtype), device="meta"))
            for name, each, _ in self._served()
        )

    def save(self, store: Store, folder: str, base: str | None = None) -> None:
        """Write a Hugging Face model into a store's folder, or with LoRA a peft adapter to `base`."""
        if not self._lora:
            self._save_whole(store, folder)
            return
        adapters = self.trained()
        if self._ranks.is_main:
            self.model.peft_config[ADAPTER].base_model_name_or_path = base
            with store.writing(folder) as path:
                self.model.save_pretrained(path, state_dict=adapters, save_embedding_layers=False)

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
            trust = self._settings.model.trust_remote_code
            saved = dict(load_policy(folder, "cpu", key="run.dir", trust=trust).named_parameters())
        self.assign(saved)

    def save_merged(self, folder: Path) -> None:
        """Write a whole Hugging Face model, from one rank. With LoRA, training cannot go on afterwards."""
        if self._lora:
            save_whole(self.model.merge_and_unload(), self.tower, folder)
        else:
            folder.mkdir(parents=True, exist_ok=True)
            self._save_whole(open_store(folder), ".")

    def _save_whole(self, store: Store, folder: str) -> None:
        """Write the float32 weights, of which each rank writes some files. The main rank adds the config."""

        def convert(tensors: Weights) -> Weights:
            return dict(self._as_in_checkpoint(tensors.items()))

        tensors = model_tensors(self.model) | self.named | (self.tower.tensors() if self.tower else {})
        files = plan_files(tensors, self._ranks)
        count = len(files)
        names = [f"model-{at + 1:05d}-of-{count:05d}.safetensors" for at in range(count)] if count > 1 else [WEIGHTS]
        if self._ranks.is_main:
            with store.writing(folder) as path:
                self.model.save_pretrained(path, state_dict={})
                self.model.config.dtype = torch.float32  # transformers notes the working weights' type
                self.model.config.save_pretrained(path)
                if self.tower:
                    self.tower.save_config(path, torch.float32)
                if count > 1:
                    shapes = ({key: torch.empty(tensors[key].shape, device="meta") for key in keys} for keys in files)
                    places = {key: name for name, part in zip(names, shapes, strict=True) for key in convert(part)}
                    (path / f"{WEIGHTS}.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
        self._ranks.wait_for_all()  # `save_pretrained` deletes any files of weights that it finds
        for number, content in own_files(tensors, self._ranks, convert):
            store.write(f"{folder}/{names[number]}", content)

    def _served(self) -> Iterator[tuple[str, Tensor, Any]]:
        """Each tensor of the base model, with its name there, and the LoRA layer that adapts it, if any."""
        if self.tower and self._settings.rollout.engine == "vllm":  # it refuses an update that leaves any weight out
            yield from ((name, tensor, None) for name, tensor in self.tower.tensors().items())
        for name, tensor in model_tensors(self._base).items():
            if ".lora_" not in name:
                owner, _, kind = name.partition(".base_layer.")
                layer = self._base.get_submodule(owner) if kind == "weight" else None
                yield name.replace(".base_layer.", "."), tensor, layer

    def _whole(self, name: str, tensor: Tensor, layer: Any, dtype: torch.dtype) -> Tensor:
        """A tensor, gathered from all ranks. Its adapter is merged into a copy, so that the base never drifts."""
        if self._masters and dtype != tensor.dtype:
            tensor = self._masters.named.get(name, tensor)
        whole = full_tensor(tensor)
        if layer is not None:
            delta = full_tensor(layer.lora_B[ADAPTER].weight) @ full_tensor(layer.lora_A[ADAPTER].weight)
            whole = whole + (delta.T if layer.fan_in_fan_out else delta) * layer.scaling[ADAPTER]
        return whole.to(_sent_type(tensor, dtype))

    def _for_engine(self, tensors: Iterator[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        return self._as_in_checkpoint(tensors) if self._settings.rollout.engine == "vllm" else tensors

    def _as_in_checkpoint(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        return self.tower.as_in_checkpoint(tensors) if self.tower else as_in_checkpoint(self._base, tensors)


def _sent_type(tensor: Tensor, dtype: torch.dtype) -> torch.dtype:
    """The type in which a tensor is sent. A buffer keeps its own, as it does in the learner."""
    return dtype if isinstance(tensor, nn.Parameter) else tensor.dtype


def adapted_layers(model: PreTrainedModel) -> dict[str, Any]:
    """The layers that get adapters: the linear ones but the head. peft's `all-linear` also takes fused experts."""
    head = model.get_output_embeddings()
    return {
        name: layer
        for name, layer in model.named_modules()
        # Some routers derive from `Linear`, and return their choice of experts too.
        if isinstance(layer, (nn.Linear, Conv1D)) and layer is not head and not type(layer).__name__.endswith("Router")
    }


def _savings_needed(
    model: PreTrainedModel, tower: VisionTower | None, config: Config, device: torch.device, needs: Needs
) -> tuple[float, bool]:
    """The most tokens in a pass without gradient checkpointing, and whether to reshard weights."""
    if device.type != "cuda":
        return 0 if config.learner.recompute else math.inf, bool(config.learner.reshard)
    parameters = model.num_parameters()
    room = learner_room(parameters, model.config, config, torch.cuda.get_device_properties(device).total_memory)
    room -= sum(each.nbytes for each in tower.tensors().values()) if tower else 0
    footprint = Footprint.of(parameters, model.config, config, needs)
    return footprint.tokens_kept(config, room), footprint.savings(config, room)[1]
