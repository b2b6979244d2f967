"""The `model` section."""

from typing import Any, Literal

from pydantic import Field

from t2spo_ray.config.base import Section

TINY = "tiny"
"""The value of `model.name` that builds a small policy from scratch."""


class TinyConfig(Section):
    """The shape of `model.name=tiny`."""

    layers: int = Field(2, ge=1)
    """Transformer layers."""
    heads: int = Field(3, ge=1)
    """Attention heads, each 32 wide."""


class ModelConfig(Section):
    """The policy's model."""

    name: str = "Qwen/Qwen2.5-1.5B-Instruct"
    """A Hugging Face causal LM, by name or folder, or `tiny` to build one from scratch in the warm start."""
    revision: str | None = None
    """A branch, tag or commit on the hub. The manifest records the commit that was used."""
    trust_remote_code: bool = False
    """Run the Python files that come with the model. Pin `revision` to a commit that you have read."""
    chat_template: Literal["hermes"] | None = None
    """Unset: the model's own. `hermes` is ChatML with `<tool_call>` tags, for a model whose own has no tools."""
    dtype: Literal["float32", "bfloat16"] = "float32"
    """The precision of computation. Trained weights and the optimizer are always float32. On a CPU, bfloat16 needs
    AVX512-BF16 or AMX to be faster; with AVX2 alone, training is about 20 times slower in it."""
    packing: bool = True
    """Compute shared prefixes once, with no padding. For Llama, Mistral, Qwen2 and Qwen3; others are always padded."""
    vision: bool = True
    """Take images, if the model can. With false, only its language model is loaded, served and exported."""
    processor: dict[str, Any] = Field({})
    """Options for the model's own processor of images, such as `do_image_splitting` or `size`."""
    tiny: TinyConfig = TinyConfig()
