"""Loads the policy, the same way for the learner and for the transformers engine."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedModel

from t2spo_ray.errors import ModelError
from t2spo_ray.modeling.hub import loading

Weights = dict[str, torch.Tensor]
"""Parameters by Hugging Face name, with adapters merged and a tied head left out."""


def load_policy(
    folder: Path, device: str, dtype: torch.dtype = torch.float32, key: str = "model.name", *, trust: bool = False
) -> PreTrainedModel:
    """The causal LM in a folder, in evaluation mode: dropout would set the learner apart from the sampler.

    `trust` is `model.trust_remote_code`. Left unset, transformers would ask on the terminal, and wait.
    """
    with loading(key, folder):
        # torch's fused attention cannot cap its logits, and transformers would leave the cap out without a word.
        shape = AutoConfig.from_pretrained(folder, trust_remote_code=trust).get_text_config()
        attention = {"attn_implementation": "eager"} if getattr(shape, "attn_logit_softcapping", None) else {}
        model, report = AutoModelForCausalLM.from_pretrained(
            folder, dtype=dtype, output_loading_info=True, trust_remote_code=trust, **attention
        )
    if missing := sorted(report["missing_keys"]):
        raise ModelError(
            f"{key}: {folder} lacks {len(missing)} weights of a causal LM, such as {missing[0]}. "
            "Fetch it again, or choose a causal LM"
        )
    # On an H100 torch prefers cuDNN's attention, which builds a plan for each shape, and a round has hundreds.
    torch.backends.cuda.enable_cudnn_sdp(False)
    model.generation_config = _plain_sampling(model.generation_config)
    return model.to(device).eval()


def _plain_sampling(given: GenerationConfig) -> GenerationConfig:
    """Sampling as training does it, with no top-k, top-p or penalty. It is what a saved policy then asks for."""
    tokens = {name: getattr(given, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    if (
        tokens["pad_token_id"] is not None and tokens["pad_token_id"] < 0
    ):  # transformers loads that, but will not save it
        tokens["pad_token_id"] = None
    return GenerationConfig(do_sample=True, top_k=0, **tokens)


def in_buckets(tensors: Iterable[tuple[str, torch.Tensor]], limit: int) -> Iterator[Weights]:
    """Copies of the tensors on the CPU, at most `limit` bytes at a time. A larger tensor goes alone."""
    bucket: Weights = {}
    size = 0
    for name, tensor in tensors:
        if bucket and size + tensor.nbytes > limit:
            yield bucket
            bucket, size = {}, 0
        bucket[name] = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        size += tensor.nbytes
    if bucket:
        yield bucket
