"""Model families, at a tiny size. The manual's table is what these tests check."""

import json

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

from actors.rollout.engines import make_engine
from learner.update import Learner
from t2spo_ray.errors import ModelError
from t2spo_ray.modeling.chat import Chat
from tests.commands import ROOT
from tests.helpers import rows, small, steps

SHAPE = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
SHAPE |= {
    "num_key_value_heads": 1,
    "head_dim": 16,
    "initializer_range": 0.3,
    "pad_token_id": None,
    "bos_token_id": None,
}
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": None},
    "qwen2": {},
    "qwen3": {},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "gemma2": {"attn_logit_softcapping": 5.0, "query_pre_attn_scalar": 1},
    "gemma3_text": {},
    "phi3": {},
    "olmo2": {},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_trains_as_eager_attention_computes_and_as_the_manual_says(policy, played, tmp_path, family):
    tokenizer, episodes = Chat.load(policy).tokenizer, played[:4]
    torch.manual_seed(0)
    shape = AutoConfig.for_model(family, vocab_size=len(tokenizer), eos_token_id=0, **SHAPE, **FAMILIES[family])
    AutoModelForCausalLM.from_config(shape).save_pretrained(folder := tmp_path / "model")
    tokenizer.save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps({"temperature": 0.6, "repetition_penalty": 1.1}))

    for rank in (0, 2):
        learner = Learner(folder, small(f"learner.lora.rank={rank}", "learner.lr=1e-2"))
        before = torch.cat(learner.logprobs(rows(episodes)))
        learner.update(episodes, np.ones(len(steps(episodes))))
        assert (torch.cat(learner.logprobs(rows(episodes))) - before).abs().max() > 1e-3
        (saved := tmp_path / str(rank)).mkdir()
        learner.save(saved, str(folder))
        Learner(folder, small(f"learner.lora.rank={rank}")).restore(saved, 1)

        eager = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
        for name, weight in learner.weights():
            eager.get_parameter(name).data.copy_(weight)
        free = type(row := rows(episodes)[0])(row.prompt, row.reply)
        logits = eager(torch.tensor([[*row.prompt, *row.reply[:-1]]])).logits[0, len(row.prompt) - 1 :]
        expected = logits.log_softmax(-1)[range(len(row.reply)), row.reply]
        torch.testing.assert_close(learner.logprobs([free])[0], expected, atol=1e-3, rtol=0)

    asked = GenerationConfig.from_pretrained(tmp_path / "0")
    assert (asked.do_sample, asked.top_k, asked.repetition_penalty or 1, asked.temperature or 1) == (True, 0, 1, 1)
    try:
        engine = make_engine(folder, [0], small()) and "yes"
    except ModelError:
        engine = "no"
    line = f"| `{family}` | {'yes' if learner.policy.forward.packed else 'no'} | {engine} |"
    assert line in (ROOT / "docs/configuration.md").read_text()
