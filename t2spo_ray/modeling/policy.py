"""Loads the policy, the same way for the learner and for the transformers engine."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from numpy.typing import ArrayLike
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange, revert_weight_conversion
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils.logging import disable_progress_bar, get_verbosity, set_verbosity, set_verbosity_error

from t2spo_ray.errors import ModelError
from t2spo_ray.modeling.hub import loading

Weights = dict[str, torch.Tensor]
"""Tensors by Hugging Face name, with adapters merged and a tied head left out."""

UNWRAPPED_NAMES = {
    r"^language_model\.model\.": "model.",
    r"^language_model\.lm_head\.": "lm_head.",
    r"^model\.(?:language|text)_model\.": "model.",
}
"""From the names in a multimodal checkpoint to those of its language model alone."""


def is_multimodal(folder: Path, *, trust: bool = False) -> bool:
    """Whether the folder's language model is wrapped with another part, such as a vision tower."""
    with loading("model.name", folder):
        whole = AutoConfig.from_pretrained(folder, trust_remote_code=trust)
    return whole.get_text_config() is not whole


def text_config(folder: Path, key: str = "model.name", *, trust: bool = False) -> PreTrainedConfig:
    """The transformers config of the folder's language model."""
    with loading(key, folder):
        whole = AutoConfig.from_pretrained(folder, trust_remote_code=trust)
    shape = whole.get_text_config()
    if getattr(whole, "quantization_config", None):
        raise ModelError(f"{key}: {folder} is quantized, and cannot be trained. Name the model that it was made from")
    if shape is not whole:
        if shape.model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
            raise ModelError(f"{key}: transformers cannot run the text of a {whole.model_type} model by itself")
        shape.tie_word_embeddings = getattr(whole, "tie_word_embeddings", shape.tie_word_embeddings)
        shape.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[shape.model_type]]
    return shape


def load_policy(
    folder: Path, device: str, dtype: torch.dtype = torch.float32, key: str = "model.name", *, trust: bool = False
) -> PreTrainedModel:
    """The causal LM in a folder, in evaluation mode: dropout would set the learner apart from the sampler.

    Of a multimodal model it is the language model alone. `trust` is `model.trust_remote_code`. Left unset,
    transformers would ask on the terminal, and wait.
    """
    disable_progress_bar()  # it would fill a job's log
    shape = text_config(folder, key, trust=trust)
    is_wrapped = is_multimodal(folder, trust=trust)
    with loading(key, folder), quiet_loading() if is_wrapped else nullcontext():
        model, report = AutoModelForCausalLM.from_pretrained(
            folder,
            config=shape,
            dtype=dtype,
            key_mapping=UNWRAPPED_NAMES if is_wrapped else None,
            # torch's fused attention cannot cap its logits, and transformers would leave the cap out without a word.
            attn_implementation="eager" if getattr(shape, "attn_logit_softcapping", None) else None,
            output_loading_info=True,
            trust_remote_code=trust,
        )
    if missing := sorted(report["missing_keys"]):
        raise ModelError(
            f"{key}: {folder} lacks {len(missing)} weights of a causal LM, such as {missing[0]}. "
            "Fetch it again, or choose a causal LM"
        )
    # On an H100 torch prefers cuDNN's attention, which builds a plan for each shape, and a round has hundreds.
    torch.backends.cuda.enable_cudnn_sdp(False)
    model.generation_config = _plain_sampling(model.generation_config)
    # transformers would save under the names that it read, which may be a wrapper's. vLLM expects the usual ones.
    usual = get_model_conversion_mapping(model, add_legacy=False)
    model._weight_conversions = [each for each in usual if not isinstance(each, PrefixChange)]
    return model.to(device).eval()


@contextmanager
def quiet_loading() -> Iterator[None]:
    """A context for loading one part of a model. transformers would list all other weights as unexpected."""
    level = get_verbosity()
    set_verbosity_error()
    disable_progress_bar()
    try:
        yield
    finally:
        set_verbosity(level)


def meta_policy(folder: Path, key: str = "model.name", *, trust: bool = False) -> PreTrainedModel:
    """The model that `load_policy` gives, with shapes and no values. It reads only the config."""
    shape = text_config(folder, key, trust=trust)
    with loading(key, folder), torch.device("meta"):
        return AutoModelForCausalLM.from_config(shape, trust_remote_code=trust)


def on_device(values: ArrayLike, device: torch.device, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """The values as a tensor. `torch.tensor(values, device=...)` would first wait for all of a GPU's queued work."""
    return torch.tensor(values, dtype=dtype).to(device, non_blocking=True)


def indices(values: ArrayLike, device: torch.device) -> torch.Tensor:
    """`on_device` for integers."""
    return on_device(values, device, torch.long)


def logits_at(
    model: Any, places: torch.Tensor, images: tuple[torch.Tensor, torch.Tensor] | None = None, **inputs: Any
) -> torch.Tensor:
    """The model's output at these places in its flattened batch. The head sees no other token.

    `images` has the places of any placeholder tokens, and the embeddings to use there.
    """

    def show(_: torch.nn.Module, __: object, embedded: torch.Tensor) -> torch.Tensor:
        assert images
        return embedded.flatten(0, 1).index_copy(0, images[0], images[1].to(embedded.dtype)).view_as(embedded)

    def select(_: torch.nn.Module, given: tuple[torch.Tensor]) -> torch.Tensor:
        return given[0].flatten(0, 1).index_select(0, places)[None]

    # Not `logits_to_keep`: with several threads, its backward pass adds in a different order each time.
    with (
        model.get_output_embeddings().register_forward_pre_hook(select, prepend=True),
        model.get_input_embeddings().register_forward_hook(show) if images else nullcontext(),
    ):
        return model(**inputs, use_cache="past_key_values" in inputs).logits[0]


def model_tensors(model: torch.nn.Module) -> Weights:
    """The model's parameters and persistent buffers. A tied one is there once."""
    stored = model.state_dict().keys()
    buffers = {name: buffer for name, buffer in model.named_buffers() if name in stored}
    return dict(model.named_parameters()) | buffers


def as_in_checkpoint(
    model: PreTrainedModel, tensors: Iterable[tuple[str, torch.Tensor]]
) -> Iterator[tuple[str, torch.Tensor]]:
    """The model's tensors as a checkpoint names and shapes them: fused experts, for one, come apart."""
    for name, tensor in tensors:
        yield from revert_weight_conversion(model, {name: tensor}).items()


def _plain_sampling(given: GenerationConfig) -> GenerationConfig:
    """Sampling as training does it, with no top-k, top-p or penalty. It is what a saved policy then asks for."""
    tokens = {name: getattr(given, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    if (tokens["pad_token_id"] or 0) < 0:  # transformers loads that, but will not save it
        tokens["pad_token_id"] = None
    return GenerationConfig(do_sample=True, top_k=0, **tokens)


def in_buckets(tensors: Iterable[tuple[str, torch.Tensor]], limit: float) -> Iterator[Weights]:
    """The tensors in their order, at most `limit` bytes at a time. A larger tensor goes alone."""
    bucket: Weights = {}
    size = 0
    for name, tensor in tensors:
        if bucket and size + tensor.nbytes > limit:
            yield bucket
            bucket = {}
            size = 0
        bucket[name] = tensor
        size += tensor.nbytes
    if bucket:
        yield bucket


def host_copies(tensors: Iterable[tuple[str, torch.Tensor]]) -> Iterator[tuple[str, torch.Tensor]]:
    """Copies on the CPU that share no memory, as safetensors requires. Unfused experts are views of one tensor."""
    return ((name, each.to("cpu", copy=True, memory_format=torch.contiguous_format)) for name, each in tensors)
