"""A tiny random vision-language model of each family, with its real processor, and pictures to show it."""

from importlib.util import find_spec

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText

from learner.tiny import tiny_tokenizer
from tests.chats import WORDS
from tests.families import RECURRENT, SHAPE, TIED, WINDOW

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}\n{% for p in m.content %}{{ 'IMAGE' if p.type == 'image' else p.text }}"
    "{% endfor %}{{ eos_token }}{% endfor %}{% if add_generation_prompt %}assistant\n{% endif %}"
)
TOWER = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 16, "num_attention_heads": 1}
TOWER |= {"image_size": 32, "patch_size": 8, "initializer_range": 0.3}
SEEING = ["SmolVLM", "Gemma 3", "Qwen3.5"]


def noise(seed, width=32, height=32):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def _smolvlm(tokenizer):
    tiles = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    tokenizer.add_special_tokens({"additional_special_tokens": ["<global-img>", *tiles]})
    pixels = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
    processor = transformers.Idefics3Processor(pixels, tokenizer, 4, TEMPLATE.replace("IMAGE", "<image>"))
    text = SHAPE | {"model_type": "llama", "pad_token_id": 1}
    own = {"scale_factor": 2, "image_token_id": processor.image_token_id, "pad_token_id": 0}
    return processor, AutoConfig.for_model("idefics3", text_config=text, vision_config=TOWER, **own)


def _gemma(tokenizer):
    names = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer.backend_tokenizer, eos_token=tokenizer.eos_token, extra_special_tokens=names
    )
    tokenizer.add_tokens(["\n" * count for count in range(1, 5)])  # vLLM looks for these
    pixels = transformers.Gemma3ImageProcessorPil(size={"height": 32, "width": 32})
    processor = transformers.Gemma3Processor(pixels, tokenizer, TEMPLATE.replace("IMAGE", "<start_of_image>"), 4)
    own = {f"{name}_index": getattr(tokenizer, f"{name}_id") for name in names} | TIED | {"mm_tokens_per_image": 4}
    return processor, AutoConfig.for_model("gemma3", text_config=SHAPE | WINDOW, vision_config=TOWER, **own)


def _qwen(tokenizer):
    if not find_spec("torchvision"):
        pytest.skip("Qwen3.5's processor needs torchvision. scripts/test-vllm has it")
    names = {"vision_start": "vision_start", "vision_end": "vision_end", "image": "image_pad", "video": "video_pad"}
    tokenizer.add_special_tokens({"additional_special_tokens": [f"<|{each}|>" for each in names.values()]})
    patches = {"patch_size": 8, "size": {"shortest_edge": 32 * 32, "longest_edge": 64 * 64}}
    processor = transformers.Qwen3VLProcessor(
        transformers.Qwen2VLImageProcessor(**patches),
        tokenizer,
        transformers.Qwen3VLVideoProcessor(**patches),
        TEMPLATE.replace("IMAGE", "<|vision_start|><|image_pad|><|vision_end|>"),
    )
    own = {f"{name}_token_id": tokenizer.convert_tokens_to_ids(f"<|{text}|>") for name, text in names.items()}
    tower = {"depth": 1, "hidden_size": 32, "intermediate_size": 16, "num_heads": 1, "out_hidden_size": 64}
    tower |= {"patch_size": 8, "num_position_embeddings": 16, "initializer_range": 0.3}
    return processor, AutoConfig.for_model(
        "qwen3_5", text_config=SHAPE | RECURRENT | TIED, vision_config=tower, **own, **TIED
    )


def write_seeing(family, folder):
    """Save a model of the family with its processor, as its makers would, and return both."""
    processor, shape = dict(zip(SEEING, [_smolvlm, _gemma, _qwen], strict=True))[family](tiny_tokenizer([WORDS * 3]))
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(shape, attn_implementation="eager")
    for parameter in model.parameters():
        if parameter.ndim == 1 or not parameter.any():  # Gemma's projector starts at 0, and would hide every image
            parameter.data += 0.1 * torch.randn_like(parameter)
        parameter.data = parameter.data.bfloat16().float()  # as in a released checkpoint
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model.eval(), processor
