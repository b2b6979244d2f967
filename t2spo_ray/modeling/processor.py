"""A vision-language model's own processor, which turns an image into pixel values and placeholder tokens."""

from collections.abc import Sequence
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub.dataclasses import validate_typed_dict
from huggingface_hub.errors import StrictDataclassError
from PIL import Image

from t2spo_ray.config import ModelConfig
from t2spo_ray.errors import ConfigError
from t2spo_ray.modeling.hub import loading
from t2spo_ray.pictures import Picture
from t2spo_ray.prompt import ImageSpan, Tokens

FAMILIES = {"idefics3": "text_model", "qwen3_5": "language_model", "gemma3": "language_model"}
"""By transformers' `model_type`, the attribute that holds the language model."""


def why_no_images(folder: Path, config: ModelConfig) -> str | None:
    """The reason why the model in a folder takes no images, or None if it does."""
    from transformers import PreTrainedConfig

    family = PreTrainedConfig.get_config_dict(folder)[0].get("model_type")
    if family not in FAMILIES:
        return f"it is a {family} model. Choose a SmolVLM, a Qwen3.5, or a Gemma 3 from 4B"
    if not config.vision:
        return "model.vision is false"
    if not any(folder.glob("*processor_config.json")):
        return f"{folder} has no processor"
    if family == "qwen3_5" and not find_spec("torchvision"):
        return "its processor needs torchvision. Install that"
    return None


class Processor:
    """The processor of a model that takes images, with the options of `model.processor`."""

    def __init__(self, folder: Path, config: ModelConfig) -> None:
        from transformers import AutoConfig, AutoProcessor

        with loading("model.name", folder):
            self.inner = AutoProcessor.from_pretrained(folder, **config.processor)
            self.placeholder: int = AutoConfig.from_pretrained(folder).image_token_id
            """The id of the tokens whose embeddings the vision tower gives."""
        self.mark: str = self.inner.image_token
        """What the chat template writes for an image, and the processor expands."""
        known = self.inner.image_processor.valid_kwargs.__annotations__
        self._options = {name: value for name, value in config.processor.items() if name in known}
        for name in config.processor.keys() - known.keys() - vars(self.inner).keys():
            raise ConfigError(f"model.processor.{name} is no option of this processor. It has: {', '.join(known)}")
        self._of_size = lru_cache(1024)(self._expand)
        self._size = lru_cache(256)(lambda picture: picture.image().size)
        try:
            validate_typed_dict(self.inner.image_processor.valid_kwargs, self._options)
        except StrictDataclassError as error:
            raise ConfigError(f"model.processor: {error}") from None

    def inputs(self, image: Image.Image) -> dict[str, Any]:
        """The model's inputs for a prompt that is one image."""
        return self.inner(
            text=self.mark, images=[image], add_special_tokens=False, return_tensors="pt", **self._options
        )

    def expanded(self, text: str, pictures: Sequence[Picture]) -> str:
        """A text that has a `mark` for each picture, with the pictures' tokens in their place."""
        first, *rest = text.split(self.mark)
        texts = (self._of_size(self._size(picture))[0] for picture in pictures)
        return first + "".join(tokens + after for tokens, after in zip(texts, rest, strict=True))

    def spans(self, ids: Tokens, pictures: Sequence[Picture]) -> tuple[ImageSpan, ...]:
        """Where each picture is among the ids of an `expanded` text."""
        counts = [self._of_size(self._size(picture))[1] for picture in pictures]
        places = np.split(np.flatnonzero(ids == self.placeholder), np.cumsum(counts)[:-1])
        return tuple(ImageSpan(int(own[0]), int(own[-1]) + 1, each) for own, each in zip(places, pictures, strict=True))

    def _expand(self, size: tuple[int, int]) -> tuple[str, int]:
        """The text of an image's tokens, and how many are placeholders. In these families only its size matters."""
        (ids,) = self.inputs(Image.new("RGB", size))["input_ids"]
        return self.inner.tokenizer.decode(ids), int((ids == self.placeholder).sum())
