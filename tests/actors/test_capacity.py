"""The estimates of GPU memory and disk space, at Qwen2.5's real shapes and against what is really written."""

import shutil

import numpy as np
import pytest
import torch
from transformers import AutoConfig

from actors.driver.capacity import checkpoint_bytes, require_disk_space, require_gpu_memory, with_longest_prompts
from learner.footprint import Footprint, gpu_layout, learner_room, sequence_bytes
from t2spo_ray.config.loading import load_config
from t2spo_ray.errors import ConfigError
from t2spo_ray.method.registry import algorithm_needs
from t2spo_ray.modeling.policy import load_policy, meta_policy
from t2spo_ray.runs.folder import RunFolder
from t2spo_ray.types import Reply
from tests.families import update, write_model
from tests.helpers import Learner, small

FIELDS = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "vocab_size")
QWEN = {"1.5B": (1536, 8960, 12, 2, 151936), "7B": (3584, 18944, 28, 4, 152064)}
RECIPES = ["alfworld-1.5b", "alfworld-1.5b-one-gpu", "webshop-1.5b", "alfworld-7b", "webshop-7b"]
RECIPES += ["alfworld-1.5b-shared", "alfworld-7b-shared"]


def qwen(folder, config, size=None):
    """The folder, with the config of the Qwen2.5 that the recipe names, or of another size."""
    size = size or config.model.name.split("-")[1]
    shape = dict(zip(FIELDS, QWEN[size], strict=True), num_hidden_layers=28, tie_word_embeddings=size == "1.5B")
    AutoConfig.for_model("qwen2", **shape).save_pretrained(folder)
    return folder


def estimate(folder, recipe, *options, card=80e9):
    config = load_config(recipe, options)
    return require_gpu_memory(qwen(folder, config), config, card)


@pytest.mark.parametrize("recipe", RECIPES)
def test_each_recipe_fits_its_gpus_and_only_7b_recomputes(tmp_path, recipe):
    line = estimate(tmp_path, recipe)
    assert "holds {0} of {0} sequences".format(load_config(recipe).rollout.concurrency) in line
    assert ("recomputes" in line) == ("7b" in recipe)


@pytest.mark.parametrize("recipe", ["agent-1.5b", "agent-1.5b-shared"])
def test_an_agent_with_the_whole_context_recomputes_only_its_longest_sequences(tmp_path, recipe):
    line = estimate(tmp_path, recipe, "rollout.max_prompt_tokens=32256")
    kept = int(line.partition("for sequences of over ")[2].split()[0].replace(",", ""))
    assert 8192 < kept < 32768
    assert "recomputes" not in estimate(tmp_path, recipe, f"rollout.max_prompt_tokens={kept - 512}")


def test_the_vision_recipe_fits_and_its_tower_counts(tmp_path):
    text = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34, "sliding_window": 1024}
    tower = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16}
    tower |= {"image_size": 896, "patch_size": 14, "vision_use_head": False}
    AutoConfig.for_model("gemma3", text_config=text, vision_config=tower).save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text("{}")
    seeing, blind = (
        require_gpu_memory(tmp_path, load_config("vision-4b", [f"model.vision={on}"]), 80e9) for on in (True, False)
    )
    assert float(seeing.split()[1]) - float(blind.split()[1]) == pytest.approx(2 * 0.42, abs=0.11)


def test_a_teacher_counts_with_its_share_of_the_weights(tmp_path):
    def learner(*options, card=80e9):
        line = estimate(tmp_path, "distill-1.5b", teacher, "learner.recompute=true", *options, card=card)
        return float(line.split()[1])

    teacher = f"teacher.name={qwen(tmp_path / '7B', None, '7B')}"
    alone = ["teacher.name=null", "algorithm={name: grpo, kl: 0}"]
    assert learner() - learner(*alone) == pytest.approx(2 * 7.6, abs=0.2)
    assert learner("learner.ranks=4") - learner("learner.ranks=4", *alone) < 2 * 7.6 / 2
    assert "recomputes" not in estimate(tmp_path, "distill-1.5b", teacher)
    with pytest.raises(ConfigError, match=r"choose a smaller teacher\.name"):
        learner(card=40e9)


@pytest.mark.parametrize(
    ("recipe", "options", "remedy", "fix"),
    [
        ("alfworld-7b", ["learner.ranks=1"], "learner.lora.rank", "learner.lora.rank=16"),
        ("alfworld-7b", ["learner.recompute=false"], "unset learner.recompute", "learner.recompute=null"),
        ("alfworld-1.5b", ["estimator={history_rows: 10000, svd_dims: 200}"], "estimator.gpus=1", "estimator.gpus=1"),
        ("alfworld-1.5b", ["rollout.gpus=0.25", "estimator.gpus=0"], "rollout.gpus=1", "rollout.gpus=1"),
        (
            "alfworld-1.5b-one-gpu",
            ["rollout.vllm.gpu_memory_utilization=0.8"],
            "lower rollout.vllm.gpu_memory_utilization",
            "rollout.vllm.gpu_memory_utilization=0.5",
        ),
        ("alfworld-7b", ["rollout.vllm.gpu_memory_utilization=0.2"], "Raise .* rollout.gpus", "rollout.gpus=2"),
        (
            "alfworld-7b",
            ["rollout={engine: transformers, concurrency: 256}"],
            "lower rollout.concurrency",
            "rollout.concurrency=64",
        ),
    ],
)
def test_what_cannot_fit_is_refused_with_a_key_that_makes_it_fit(tmp_path, recipe, options, remedy, fix):
    with pytest.raises(ConfigError, match=remedy):
        estimate(tmp_path, recipe, *options)
    assert "on a GPU of 80.0 GB" in estimate(tmp_path, recipe, *options, fix)


@pytest.mark.parametrize(
    ("options", "card", "limit"),
    [
        ([], 80e9, 32768 - 512),
        (["rollout.max_prompt_tokens=3000"], 80e9, 3000),
        (["rollout.engine=transformers"], 80e9, 8064),
        (["rollout.gpus=0", "learner.gpus=0", "model.dtype=float32"], 0, 16128),
        ([], 8e9, 2048),
    ],
)
def test_the_prompt_limit_is_what_the_context_leaves_and_memory_holds(tmp_path, options, card, limit):
    config = load_config("agent-1.5b", options)
    assert with_longest_prompts(qwen(tmp_path, config), config, card).rollout.max_prompt_tokens == limit


def test_a_critic_counts_and_an_estimator_that_is_not_used_does_not(tmp_path):
    assert "estimator" not in estimate(tmp_path, "alfworld-1.5b", "algorithm.name=grpo", card=48e9)
    with pytest.raises(ConfigError, match="would not fit"):
        estimate(tmp_path, "alfworld-1.5b", "algorithm.name=ppo", card=48e9)
    assert require_gpu_memory(tmp_path, small(), 0) == "no GPU is used"


def test_the_learner_recomputes_to_leave_room_for_the_estimator_on_its_card(tmp_path):
    def recomputes(*options):
        config = load_config("alfworld-1.5b", options)
        model = meta_policy(qwen(tmp_path, config))
        size = model.num_parameters(), model.config, config
        return Footprint.of(*size, algorithm_needs(config)).savings(config, learner_room(*size, 64e9))[0]

    assert recomputes() and not recomputes("estimator.gpus=1")


def test_fractions_share_a_gpu_and_so_does_one_process():
    options = ["rollout={gpus: 0.5, workers: 3}", "learner.gpus=0.5", "estimator.gpus=1"]
    assert gpu_layout(small(*options)) == [("estimator",), ("learner", "rollout"), ("rollout", "rollout")]
    assert gpu_layout(small("run.ray=false", "rollout.gpus=1", "learner.gpus=1")) == [("learner", "rollout")]


@pytest.mark.parametrize("family", ["Qwen3", "Qwen3.5"])
def test_the_kv_cache_of_a_sequence_is_what_transformers_holds(tmp_path, family):
    write_model(family, tmp_path)
    model = load_policy(tmp_path, "cpu")
    layers = model(torch.ones((1, 30), dtype=torch.long), use_cache=True).past_key_values.layers
    held = sum(layer.keys.nbytes + layer.values.nbytes for layer in layers if hasattr(layer, "keys"))
    assert sequence_bytes(model.config, small("rollout={max_prompt_tokens: 20, max_reply_tokens: 10}")) == held


@pytest.mark.slow
@pytest.mark.parametrize("critic", [False, True])
@pytest.mark.parametrize(
    ("family", "rank"), [("Qwen2.5", 0), ("Mixtral", 0), ("Gemma 3 from 4B", 0), ("Qwen3-MoE", 64)]
)
def test_a_checkpoint_is_as_large_as_estimated(tmp_path, family, rank, critic):
    write_model(family, tmp_path / "model")
    config = small(f"learner.lora.rank={rank}", f"algorithm.name={'ppo' if critic else 'grpo'}")
    learner = Learner(tmp_path / "model", config)
    tokens = np.arange(4, dtype=np.int32)
    update(learner, [tokens] * 2, [Reply(tokens, np.zeros(4, np.float32))] * 2)
    learner.save(tmp_path / "saved", "base")
    written = sum(file.stat().st_size for file in (tmp_path / "saved").rglob("*.safetensors"))
    assert checkpoint_bytes(tmp_path / "model", config) == pytest.approx(written, rel=0.02)


@pytest.mark.parametrize(
    ("saved", "options", "more"),
    [
        ([], ["run.keep_checkpoints=null"], 6),
        ([], ["run.keep_checkpoints=null", "run.rounds=151"], 7),
        ([25, 50, 60], ["run.keep_checkpoints=null"], 4),
        ([], ["run.keep_checkpoints=2"], 4),
        ([], ["run.keep_checkpoints=2", "eval.every=0"], 3),
        ([], ["run.keep_checkpoints=2", "run.rounds=3"], 1),
        ([25], ["run.keep_checkpoints=2"], 3),
        ([25, 50, 75], ["run.keep_checkpoints=2"], 1),
    ],
)
def test_checkpoints_that_the_disk_cannot_hold_are_refused(tmp_path, saved, options, more):
    run = RunFolder(tmp_path / "new/run")
    config = small("run={rounds: 150, checkpoint_every: 25}", *options)
    for round in saved:
        run.store.write(f"{run.checkpoint(round)}/weights", b"")
    share = shutil.disk_usage(tmp_path).free // more
    assert "free" in require_disk_space(run, config, share * 94 // 100)
    with pytest.raises(ConfigError, match=r"Lower run\.keep_checkpoints"):
        require_disk_space(run, config, share * 106 // 100)
