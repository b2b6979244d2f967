"""The frozen vision tower of a vision-language model, beside its language model.

The policy is the language model alone. The tower gives the embeddings of its placeholder tokens, and any positions or
attention mask that the family has for images. So training, packing and sharding are as for text.
"""

import copy
import re
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from inspect import signature
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np
import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedConfig, PreTrainedModel
from transformers.models.gemma3.modeling_gemma3 import create_masks_for_vision_model

from t2spo_ray.config import ModelConfig
from t2spo_ray.errors import ModelError
from t2spo_ray.modeling.hub import loading
from t2spo_ray.modeling.policy import as_in_checkpoint, model_tensors, quiet_loading
from t2spo_ray.modeling.processor import FAMILIES, Processor, why_no_images
from t2spo_ray.pictures import Picture
from t2spo_ray.prompt import Piece, Prompt

KEPT_BYTES = 1 << 30
"""The host memory for the embeddings of images that are not in use, but may come again."""

_LOADED: "WeakValueDictionary[object, VisionTower]" = WeakValueDictionary()


def load_tower(folder: Path, config: ModelConfig, device: str = "cpu") -> "VisionTower | None":
    """The tower of the model in a folder, if it takes images. An engine and a learner in one process share it."""
    if why_no_images(folder, config):
        return None
    key = (folder, config.model_dump_json(), device)
    tower = _LOADED[key] = _LOADED.get(key) or VisionTower(folder, config, device)
    return tower


def tower_parameters(folder: Path, config: ModelConfig) -> int:
    """The number of weights in a model's tower, which is 0 if it has none. It reads only the config."""
    if why_no_images(folder, config):
        return 0
    with torch.device("meta"):
        return _without_language(
            AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(folder))
        ).num_parameters()


class VisionTower:
    """Encodes each distinct image once, and adds the images to the language model's inputs."""

    def __init__(self, folder: Path, config: ModelConfig, device: str) -> None:
        self._processor = Processor(folder, config)
        self._shape = AutoConfig.from_pretrained(folder)
        no_blocks = copy.deepcopy(self._shape)
        no_blocks.text_config.num_hidden_layers = 0
        if hasattr(no_blocks.text_config, "layer_types"):
            no_blocks.text_config.layer_types = []
        with loading("model.name", folder), quiet_loading():
            whole, report = AutoModelForImageTextToText.from_pretrained(
                folder, config=no_blocks, dtype=getattr(torch, config.dtype), output_loading_info=True
            )
        if missing := report["missing_keys"]:
            raise ModelError(f"model.name: {folder} lacks weights such as {min(missing)}. Fetch it again")
        self._whole = _without_language(whole).requires_grad_(False).to(device).eval()
        self._device = device
        self._encoded: OrderedDict[str, tuple[Tensor, Tensor | None]] = OrderedDict()
        self._shifts: WeakKeyDictionary[Prompt, Tensor] = WeakKeyDictionary()
        self._bytes = 0
        self.encodings = 0
        """How many images it has encoded."""

    def with_images(self, inputs: dict[str, Any], pieces: Sequence[Piece], shape: PreTrainedConfig) -> dict[str, Any]:
        """The arguments of `logits_at` for a batch of these pieces, given those for its text.

        `shape` is the language model's config. No piece may begin or end within an image.
        """
        ids = inputs["input_ids"]
        places = []
        embeddings = []
        for piece in pieces:
            for span in piece.prompt.images:
                if piece.start <= span.start < piece.end:
                    own = np.flatnonzero(piece.prompt.ids[span.start : span.end] == self._processor.placeholder)
                    places.append(torch.tensor(own + span.start - piece.start + piece.place))
                    embeddings.append(self._encode(span.image, len(own))[0])
        if self._shape.model_type == "qwen3_5":
            inputs = inputs | {"position_ids": self._positions(inputs, pieces)}
        if not places:
            return inputs
        at = torch.cat(places).to(ids.device)
        if self._shape.model_type == "gemma3":
            inputs = inputs | {"attention_mask": _two_way_masks(inputs, at, shape, embeddings[0].dtype)}
        return inputs | {"images": (at, torch.cat(embeddings).to(ids.device))}

    def trim(self) -> None:
        """Forget the images that were used least recently, down to `KEPT_BYTES`."""
        while self._bytes > KEPT_BYTES:
            self._bytes -= self._encoded.popitem(last=False)[1][0].nbytes

    def tensors(self) -> dict[str, Tensor]:
        """The tower's weights, under their names in the whole model."""
        return model_tensors(self._whole)

    def as_in_checkpoint(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """Tensors of the language model or of the tower, as a checkpoint of the whole model names them."""
        own = self.tensors()
        inner = f"model.{FAMILIES[self._shape.model_type]}."
        renamed = ((name if name in own else name.replace("model.", inner, 1), tensor) for name, tensor in tensors)
        for name, tensor in as_in_checkpoint(self._whole, renamed):
            # Gemma's released checkpoints have this part of a name, and vLLM needs it. transformers may leave it out.
            yield re.sub(r"^vision_tower\.(?!vision_model)", "vision_tower.vision_model.", name), tensor

    def save_config(self, folder: Path, dtype: torch.dtype) -> None:
        """Write the whole model's config and its processor, with the options that it was trained with."""
        shape = copy.deepcopy(self._shape)
        shape.dtype = shape.text_config.dtype = shape.vision_config.dtype = dtype
        shape.save_pretrained(folder)
        self._processor.inner.save_pretrained(folder)

    def _encode(self, picture: Picture, tokens: int | None = None) -> tuple[Tensor, Tensor | None]:
        """A picture's embeddings on the host, and its grid of patches if positions depend on that."""
        if picture.key not in self._encoded:
            inputs = self._processor.inputs(picture.image())
            encode = self._whole.model.get_image_features
            pixels = {name: inputs[name].to(self._device) for name in signature(encode).parameters if name in inputs}
            with torch.inference_mode(False), torch.no_grad():  # the learner cannot use an engine's inference tensors
                found = torch.cat([*encode(**pixels, return_dict=True).pooler_output]).cpu()
            self._encoded[picture.key] = found, inputs.get("image_grid_thw")
            self._bytes += found.nbytes
            self.encodings += 1
        self._encoded.move_to_end(picture.key)
        found, grid = self._encoded[picture.key]
        if tokens not in (None, len(found)):
            raise ModelError(
                f"an image has {tokens} tokens in the prompt, and {len(found)} from the vision tower. Make the options "
                "in model.processor agree with each other, and give any teacher the policy's processor"
            )
        return found, grid

    def _positions(self, inputs: dict[str, Any], pieces: Sequence[Piece]) -> Tensor:
        """Qwen's positions in time, height and width: [3, rows, tokens]."""
        ids = inputs["input_ids"]
        shifts = torch.zeros((3, ids.numel()), dtype=torch.long)
        for piece in pieces:
            if piece.prompt.images:  # a reply goes on as the prompt's last token
                within = torch.arange(piece.start, piece.end).clamp(max=len(piece.prompt) - 1)
                shifts[:, piece.place : piece.place + len(within)] = self._shifts_of(piece.prompt)[:, within]
        plain = inputs.get("position_ids", torch.arange(ids.shape[1], device=ids.device))
        return plain + shifts.view(3, *ids.shape).to(ids.device)

    def _shifts_of(self, prompt: Prompt) -> Tensor:
        """For each token, its three positions less its index."""
        if prompt not in self._shifts:
            is_image = torch.zeros((1, len(prompt)), dtype=torch.long)
            for span in prompt.images:
                is_image[0, span.start : span.end] = 1
            grids = torch.cat([self._encode(span.image)[1] for span in prompt.images])  # type: ignore[misc]
            positions, _ = self._whole.model.get_rope_index(torch.tensor(prompt.ids[None]), is_image, grids)
            self._shifts[prompt] = positions[:, 0] - torch.arange(len(prompt))
        return self._shifts[prompt]


def save_whole(model: PreTrainedModel, tower: VisionTower | None, folder: Path) -> None:
    """Write a language model as a Hugging Face model, with its tower and processor if it has them."""
    if not tower:
        model.save_pretrained(folder)
        return
    tensors = dict(tower.as_in_checkpoint((model_tensors(model) | tower.tensors()).items()))
    model.save_pretrained(folder, state_dict=tensors, save_original_format=False)
    tower.save_config(folder, model.dtype)


def _without_language(whole: PreTrainedModel) -> PreTrainedModel:
    whole.lm_head = None
    setattr(whole.model, FAMILIES[whole.config.model_type], None)
    return whole


def _two_way_masks(
    inputs: dict[str, Any], places: Tensor, shape: PreTrainedConfig, dtype: torch.dtype
) -> dict[str, Any]:
    """Gemma's attention masks, under which the tokens of one image all see each other."""
    ids = inputs["input_ids"]
    blocks = torch.full((ids.numel(),), -1, device=ids.device)
    blocks[places] = (places.diff(prepend=places[:1]) > 1).cumsum(0)
    cache = inputs.get("past_key_values")
    blocks = torch.nn.functional.pad(blocks.view_as(ids), (cache.get_seq_length() if cache else 0, 0), value=-1)
    no_embeddings = torch.empty((*ids.shape, 0), dtype=dtype, device=ids.device)
    return create_masks_for_vision_model(shape, no_embeddings, inputs.get("attention_mask"), cache, None, blocks)
