"""Agent frameworks with their own defaults: each solves a task with a scripted policy, and trains a real one."""

from importlib.util import find_spec
from pathlib import Path

import pytest

from learner.tiny import tiny_model, tiny_tokenizer
from t2spo_ray.config import TinyConfig
from t2spo_ray.config.loading import load_config
from t2spo_ray.runs.episode_file import read_episodes
from tests.chats import call, play_config
from tests.clients import CLIENTS
from tests.commands import ROOT, command, metrics

AGENT = f"env.name={ROOT}/tests/clients.py"
ADD = call("add", '{"a": 1, "b": 2}')

pytestmark = pytest.mark.skipif(
    not all(map(find_spec, ["agents", "dspy", "langchain_openai", "pydantic_ai", "smolagents"])),
    reason="the dependency group `clients` is not installed",
)


@pytest.fixture(autouse=True)
def quiet(monkeypatch, tmp_path):
    """No traces are sent, no list of prices is fetched, and DSPy's cache is the test's own."""
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "true")
    monkeypatch.setenv("DSPY_CACHEDIR", str(tmp_path / "dspy"))


def solve(prompt):
    """The right reply to each client's prompt."""
    asked = prompt.rpartition("What is 1 + 2?")[2]
    has_result = "<tool_response>" in asked or "Observation:" in asked
    if "<total>" in prompt:
        return "<total>\n3\n</total>"
    if "<code>" in prompt:
        return f"Thought: so.\n<code>\n{'final_answer(3)' if has_result else 'print(add(1, 2))'}\n</code>"
    if "<tools>" in prompt and not has_result:
        return ADD
    if "final_answer" in prompt:
        return call("final_answer", '{"answer": "3"}')
    if "final_result" in prompt:
        return call("final_result", '{"total": 3}')
    return "3" if "<tools>" in prompt and "add_args" not in prompt else '{"total": 3}'


@pytest.mark.slow
def test_each_client_solves_its_task_and_has_its_own_calls_in_every_episode_of_a_group():
    config = load_config(
        "agent", [AGENT, "rollout.retries=0", "rollout.max_prompt_tokens=20000", "rollout.concurrency=1"]
    )
    episodes, _ = play_config(config, solve, [*CLIENTS] * 2)
    found = [(episode.assignment.task, episode.ending, len(episode.steps)) for episode in episodes]
    assert found == [(name, "success", 1 if name in ("dspy", "langchain") else 2) for name in CLIENTS] * 2
    for episode in episodes:
        if episode.assignment.task in ("openai_agents", "pydantic_ai", "anthropic"):
            first, second = episode.steps
            seen = [*first.prompt, *first.reply.ids]
            assert second.prompt.tolist()[: len(seen)] == seen


@pytest.mark.slow
def test_a_round_trains_through_every_client(tmp_path):
    prompts = Path(find_spec("smolagents").origin).with_name("prompts").glob("*.yaml")
    tokenizer = tiny_tokenizer(file.read_text() for file in sorted(prompts))
    tokenizer.save_pretrained(tmp_path / "model")
    tiny_model(tokenizer, TinyConfig(layers=1, heads=1)).save_pretrained(tmp_path / "model")
    settings = [f"model.name={tmp_path}/model", "model.chat_template=hermes", f"run.dir={tmp_path}/run", "run.rounds=1"]
    settings += [f"rollout.tasks={len(CLIENTS)}", "rollout.group_size=2", "rollout.retries=0", "env.max_steps=2"]
    command("train", "agent", AGENT, *settings, "eval.every=0", "algorithm.name=grpo", "wandb.mode=disabled")

    line = metrics(tmp_path / "run")[-1]
    assert line["policy/sampler_gap_max"] < 1e-3 < line["policy/grad_norm"]
    assert (line["train/episodes"], line["train/set_aside"], line["train/overflowed"]) == (2 * len(CLIENTS), 0, 0)
    episodes, _ = read_episodes(tmp_path / "run/episodes/train-000001.parquet")
    first = {episode.assignment.task: episode.steps[0] for episode in episodes}
    assert len(first["smolagents_code"].prompt) > 2048
    masked = {name for name, step in first.items() if step.reply.allowed}
    assert masked == {"openai_agents", "pydantic_ai", "smolagents_tools", "langchain"}
