import json

import numpy as np
import pytest
import torch

from actors.driver import launch
from t2spo_ray.config.loading import load_config
from t2spo_ray.errors import ConfigError, T2spoError
from t2spo_ray.modeling.policy import load_policy
from t2spo_ray.modeling.replies import parse_reply
from t2spo_ray.runs.folder import RunFolder
from tests.helpers import lessons, play, small, warm


@pytest.mark.slow
def test_a_warm_start_turns_a_policy_that_loses_into_one_that_wins(policy, tmp_path):
    warm(small("warmstart.steps=1", "warmstart.lr=1e-9"), tmp_path / "cold")
    config = small("rollout.tasks=16")
    cold, warmed = (np.mean([item.success for item in play(folder, config)]) for folder in (tmp_path / "cold", policy))
    assert warmed > cold + 0.15


def test_demonstrations_are_well_formed_seeded_and_from_training_tasks():
    config = small("rollout.constrained=false", "warmstart.episodes=20")
    taught = lessons(config)
    assert taught == lessons(config)
    assert len({lesson.task for lesson in taught}) == 20
    assert all(lesson.task.startswith("train/") for lesson in taught)
    assert not any(parse_reply(lesson.reply["content"], think=True)[1] for lesson in taught)


def test_noise_is_played_but_only_mistakes_are_taught():
    taught = lessons(small("warmstart.noise=0.9", "warmstart.episodes=20"))
    assert any("inventory" in lesson.messages[-1]["content"] for lesson in taught)
    assert not any("inventory" in lesson.reply["content"] for lesson in taught)
    assert any("inventory" in lesson.reply["content"] for lesson in lessons(small("warmstart.mistakes=0.5")))


def test_a_lora_warm_start_is_saved_merged(policy, tmp_path):
    config = small(f"model.name={policy}", "learner.lora.rank=2", "warmstart.steps=3", "warmstart.episodes=5")
    warm(config, tmp_path / "out")
    before, after = (load_policy(folder, "cpu").model for folder in (policy, tmp_path / "out"))
    assert torch.equal(before.embed_tokens.weight, after.embed_tokens.weight)
    assert not torch.equal(before.layers[0].mlp.up_proj.weight, after.layers[0].mlp.up_proj.weight)


def test_a_long_prompt_stops_the_warm_start(tmp_path):
    with pytest.raises(ConfigError, match=r"over rollout\.max_prompt_tokens=10"):
        warm(small("rollout.max_prompt_tokens=10"), tmp_path / "out")
    assert not list(tmp_path.iterdir())


CALL = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
TALK = {
    "tools": [{"type": "function", "function": {"name": "add", "parameters": {}}}],
    "messages": [
        {"role": "developer", "content": [{"type": "text", "text": "Be exact."}]},
        {"role": "user", "content": "Add one."},
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "1", "content": "2"},
        {"role": "assistant", "content": "It is two."},
    ],
}
AGENT = """
import json
from openai import OpenAI

TALK = json.loads(%r)

class Adder:
    def tasks(self, split): return [split]
    def run(self, task, endpoint):
        client = OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key)
        messages = TALK["messages"][:2]
        def ask(): return client.chat.completions.create(model="m", messages=messages, tools=TALK["tools"]).choices[0]
        first = ask().message
        if not first.tool_calls: return False
        messages += [first, TALK["messages"][3]]
        return json.loads(first.tool_calls[0].function.arguments) == {"a": 1} and ask().message.content == "It is two."
"""


def from_a_file(folder, *more):
    (folder / "talks.jsonl").write_text(f"{json.dumps(TALK)}\n" * 80)
    (folder / "adder.py").write_text(AGENT % json.dumps(TALK))
    settings = [f"env.name={folder}/adder.py", f"warmstart.data={folder}/talks.jsonl", f"run.dir={folder}/run"]
    settings += ["model={name: tiny, tiny: {layers: 1, heads: 2}}", "warmstart={batch: 2, lr: 1e-2}", "run.rounds=0"]
    return load_config("agent", [*settings, "eval.temperature=0", "algorithm.name=grpo", "wandb.mode=disabled", *more])


@pytest.mark.slow
def test_an_agent_gets_a_warm_start_from_conversations_with_tools(tmp_path):
    run = RunFolder(launch.train(from_a_file(tmp_path)))
    assert run.config().warmstart.steps == 80
    assert run.metrics()[0]["eval/success"] == 1


def test_only_the_assistants_messages_are_learned(tmp_path):
    first, second, *_ = lessons(from_a_file(tmp_path))
    assert [message["role"] for message in second.messages] == ["system", "user", "assistant", "tool"]
    assert first.reply["tool_calls"][0]["function"] == {"name": "add", "arguments": {"a": 1}}
    assert second.reply["content"] == "It is two."


@pytest.mark.slow
@pytest.mark.parametrize("resume", [False, True])
def test_a_failed_warm_start_does_not_block_the_next_try(tmp_path, resume):
    with pytest.raises(T2spoError, match="not finite"):
        launch.warmstart(from_a_file(tmp_path, "warmstart.lr=1e30"))
    launch.warmstart(from_a_file(tmp_path, "warmstart.steps=2", f"run.resume={resume}"))
    assert RunFolder(tmp_path / "run").config().warmstart.lr == 1e-2
    with pytest.raises(T2spoError, match="never overwritten"):
        launch.warmstart(from_a_file(tmp_path))
