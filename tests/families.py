"""A tiny random model of each family that docs/models.md lists."""

import json
from dataclasses import replace

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.chats import chat
from tests.helpers import episode

VOCABULARY = 384
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": 0,
}
TIED = {"tie_word_embeddings": True}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
WINDOW = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
RECURRENT = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]},
}
LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
FAMILIES = {
    "Qwen2.5": ("qwen2", TIED),
    "Qwen3": ("qwen3", {}),
    "Qwen3-MoE": ("qwen3_moe", EXPERTS),
    "Qwen3.5": ("qwen3_5", RECURRENT | TIED),
    "Llama 3": ("llama", {"rope_parameters": LLAMA_3_ROPE}),
    "SmolLM2": ("llama", TIED),
    "Mistral": ("mistral", {"sliding_window": None}),
    "Mixtral": ("mixtral", {"num_local_experts": 4}),
    "Gemma 2": ("gemma2", WINDOW | {"attn_logit_softcapping": 5.0, "query_pre_attn_scalar": 4}),
    "Gemma 3 1B": ("gemma3_text", WINDOW),
    "Gemma 3 from 4B": ("gemma3", WINDOW),
    "Phi-3": ("phi3", {"sliding_window": 8}),
    "OLMo 2": ("olmo2", {}),
}
VISION = {
    "qwen3_5": {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "out_hidden_size": 64},
    "gemma3": {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1},
}


def write_model(family, folder, **changes):
    """Save a model of the family as its makers would, and return it. Its generation config asks for penalties."""
    kind, own = FAMILIES[family]
    text = SHAPE | own | changes
    torch.manual_seed(0)
    if kind in VISION:
        shape = AutoConfig.for_model(kind, text_config=text, vision_config=VISION[kind], **TIED)
        model = AutoModelForImageTextToText.from_config(shape, attn_implementation="eager")
    else:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **text), attn_implementation="eager")
    for parameter in model.parameters():
        if parameter.ndim == 1:  # or a norm or a bias that was left out could have the right value all the same
            parameter.data += 0.1 * torch.randn_like(parameter)
        parameter.data = parameter.data.bfloat16().float()  # as in a released checkpoint
    model.save_pretrained(folder)
    chat().tokenizer.save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps({"temperature": 0.6, "repetition_penalty": 1.1}))
    return model.eval()


def update(learner, prompts, replies):
    """Take one update on these turns, with advantages of both signs."""
    made = episode(len(prompts))
    turns = zip(made.steps, prompts, replies, strict=True)
    steps = [step.changed(prompt=prompt, reply=reply, version=learner.version) for step, prompt, reply in turns]
    episodes = learner.resampled([replace(made, steps=steps)])
    learner.train(episodes, np.resize([1.0, -1.0], len(steps)))
