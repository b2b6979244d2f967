"""LoRA on mixtures of experts that have dense layers or shared experts."""

import pytest
import safetensors.torch
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from learner.export import export
from t2spo_ray.runs.folder import Progress, RunFolder
from t2spo_ray.types import Reply
from tests import families
from tests.families import EXPERTS, update, write_model
from tests.helpers import Learner, row_of, small

ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "first_k_dense_replace": 1}
ROUTED |= {"n_group": 1, "topk_group": 1}
LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 32, "qk_nope_head_dim": 8, "v_head_dim": 40}
MIXTURES = {
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 32},
    "qwen3_moe": EXPERTS | {"mlp_only_layers": [0]},
    "phimoe": {"num_local_experts": 4},
    "glm4_moe": ROUTED,
    "deepseek_v3": ROUTED | LATENT | {"num_key_value_heads": 2},
}


@pytest.mark.parametrize("kind", MIXTURES)
def test_the_adapter_and_the_merged_export_compute_what_the_learner_does(tmp_path, monkeypatch, kind):
    """With six layers, peft shortens the list of adapted ones."""
    monkeypatch.setitem(families.FAMILIES, kind, (kind, MIXTURES[kind] | {"num_hidden_layers": 6}))
    write_model(kind, base := tmp_path / "model")
    config = small(f"model.name={base}", "warmstart.steps=0", "learner.lr=3e-2", "learner.lora.rank=2")
    learner = Learner(base, config)
    ids = torch.arange(5, 17, dtype=torch.int32).numpy()
    (before,) = learner.logprobs([row_of(ids[:8], ids[8:])])
    update(learner, [ids[:8], ids[:5]], [Reply(ids[8:], ids[8:] * 0.0)] * 2)
    (after,) = learner.logprobs([row_of(ids[:8], ids[8:])])
    assert (after - before).abs().max() > 0.1

    run = RunFolder(tmp_path / "run")
    run.describe(config, {})
    with run.new_checkpoint(run.checkpoint(1), Progress(1)) as draft:
        learner.save(tmp_path / "run" / draft, str(base))
    for merge in (False, True):
        (tmp_path / str(merge)).mkdir()
        export(run, 1, tmp_path / str(merge), merge=merge)
    names = safetensors.torch.load_file(tmp_path / "False/adapter_model.safetensors")
    assert any("down_proj" in name for name in names) == (kind != "phimoe")
    assert not any(".experts." in name for name in names)
    adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), tmp_path / "False")
    resumed = Learner(base, config)
    resumed.restore(tmp_path / "run" / run.checkpoint(1), 1)
    torch.testing.assert_close(resumed.logprobs([row_of(ids[:8], ids[8:])])[0], after)
    for model in (adapted, AutoModelForCausalLM.from_pretrained(tmp_path / "True")):
        logits = model(torch.tensor(ids[None, :-1]).long()).logits[0, 7:]
        torch.testing.assert_close(logits.log_softmax(-1)[range(4), ids[8:]], after, atol=5e-4, rtol=0)
