"""Conversations, reply formats, tools, and environments that wait."""

import threading

import numpy as np
import pytest

import envs
from t2spo_ray.config import AlgorithmConfig
from t2spo_ray.config.loading import load_config
from t2spo_ray.errors import ConfigError
from t2spo_ray.method.ppo import PPO
from t2spo_ray.monitoring.metrics import outcome_metrics
from t2spo_ray.runs.episode_file import encode_steps, read_episodes, step_table
from t2spo_ray.types import Batch, Estimates
from tests.chats import call, play
from tests.commands import ROOT

CALCULATOR = ROOT / "examples/calculator.py"
TOOLS = ["env.context=conversation", "env.reply=tools"]
ECHO = """
import asyncio, sqlite3, sys, threading
from envs import Observation, ToolError

class Echo:
    def tasks(self, split): return [split]
    def reset(self, task):
        self.at = 0
        return Observation("Speak.")
    def step(self, action):
        self.at += 1
        done = self.at == 3
        return Observation(f"[{action}]", reward=self.at, done=done, success=done, info={"at": self.at})
"""


def saved(folder, more=""):
    (folder / "echo.py").write_text(f"{ECHO}{more}\n# {folder}")
    return folder / "echo.py"


def prompts(engine):
    return [engine.chat.tokenizer.decode(request.prompt.ids) for request in engine.requests]


def test_a_conversation_shows_the_system_prompt_and_every_turn_and_text_arrives_as_it_is(tmp_path):
    settings = "env.context=conversation", "env.reply=text", "env.system=Be kind."
    (episode,), engine = play(saved(tmp_path), [" Hello THERE\n", ""], *settings)
    turns = ["system\nBe kind.", "user\nSpeak.", "assistant\n Hello THERE\n", "user\n[ Hello THERE\n]"]
    assert prompts(engine)[1] == "".join(f"<|im_start|>{turn}<|end|>\n" for turn in turns) + "<|im_start|>assistant\n"
    assert [step.malformed for step in episode.steps] == [False, True, False]
    first, second, _ = episode.steps
    assert second.prompt.tolist()[: len(first.prompt) + len(first.reply.ids)] == [*first.prompt, *first.reply.ids]


def test_only_a_reply_in_tags_is_asked_for_tags(tmp_path):
    for context in ("window", "conversation"):
        for reply in ("tags", "text"):
            _, engine = play(saved(tmp_path), ["hi"], f"env.context={context}", f"env.reply={reply}")
            assert prompts(engine)[2].count("<action>") == (reply == "tags")


def test_rewards_by_step_and_info_are_stored_and_reach_ppo_and_the_metrics(tmp_path):
    episodes, _ = play(saved(tmp_path), ["hi"], "env.reply=text")
    (episode,), _ = read_episodes(encode_steps(step_table(episodes, Estimates.none(episodes))))
    assert ([step.reward for step in episode.steps], episode.score, episode.info) == ([1, 2, 3], 6, {"at": 3})
    assert outcome_metrics("train", episodes)["train/info_at"] == 3
    config = AlgorithmConfig(feedback="score", success_reward=1, ppo={"gamma": 1, "lam": 1})
    batch = Batch(episodes, Estimates.none(episodes), {"critic": np.zeros(3)})
    assert PPO(config).advantages(batch).value_targets.tolist() == [6, 5, 3]


def test_an_info_that_is_no_number_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="info that does not map"):
        play(saved(tmp_path, "    def step(self, action): return Observation('', info={'a': 'b'})"), ["hi"])


def test_tools_are_shown_called_and_answered_and_a_bad_call_is_told():
    replies = [call("sub", "{}"), call("add", '{"a": "x"}'), "<tool_call>{a", call("add", '{"a":1,"b":2}') * 2, "So 3"]
    (episode,), engine = play(CALCULATOR, replies, *TOOLS, task="1 + 2")
    assert '{"name": "add", "description": "Add two numbers.", "parameters": {"properties": {"a":' in prompts(engine)[0]
    assert [step.malformed for step in episode.steps] == [True, True, True, False, False]
    told = [step.observation for step in episode.steps[1:]]
    assert "no tool 'sub'" in told[0] and "b: Field required" in told[1] and "could not be read" in told[2]
    assert prompts(engine)[-1].count("<tool_response>\n3\n</tool_response>") == 2
    assert all(f"<tool_response>\n{text}\n" in prompts(engine)[-1] for text in told[:3])
    assert (episode.steps[3].action, episode.success, episode.info) == (
        "add(a=1, b=2); add(a=1, b=2)",
        True,
        {"calls": 2},
    )


def test_a_tool_may_be_async_refuse_end_the_episode_or_crash(tmp_path):
    more = """
    def tools(self): return [self.act]
    async def act(self, json: str):
        if json == "no": raise ToolError("not that")
        return {"end": Observation("Bye.", reward=2, done=True, success=True), "list": ["é"]}[json]
"""
    replies = [call("act", f'{{"json": "{word}"}}') for word in ("no", "list", "end", "crash")]
    (episode,), _ = play(saved(tmp_path, more), [*replies[:2], replies[2] + replies[3]], *TOOLS)
    assert [step.observation for step in episode.steps[1:]] == ["Error: not that", '["é"]']
    assert (episode.ending, episode.score) == ("success", 2)
    (episode,), _ = play(saved(tmp_path, more), replies[3:], *TOOLS)
    assert episode.ending == "failure" and "KeyError" in episode.error


@pytest.mark.parametrize(
    ("tools", "error"),
    [("", "must give a list of functions"), ("    tools = [lambda a: a]", "`a` must be a named argument with a type")],
)
def test_tools_that_cannot_be_shown_are_refused_at_the_start(tmp_path, tools, error):
    with pytest.raises(ConfigError, match=error):
        envs.load(load_config("agent", [f"env.name={saved(tmp_path, tools)}", *TOOLS]).env).checked_tasks("train")


def test_blocking_environments_all_wait_at_once_and_each_keeps_to_one_thread(tmp_path):
    more = """
    blocking, everyone = True, threading.Barrier(64, timeout=60)
    def __init__(self):
        self.database = sqlite3.connect(":memory:")
        self.built_on = threading.current_thread()
    def step(self, action):
        assert self.built_on is not threading.main_thread()
        self.everyone.wait()
        return Observation(str(self.database.execute("select 1").fetchone()), done=True, success=True)
    def close(self): self.database.close()
"""
    before = {*threading.enumerate()}
    episodes, _ = play(saved(tmp_path, more), ["hi"], count=64)
    assert all(episode.success for episode in episodes)
    for thread in {*threading.enumerate()} - before:
        thread.join(30)
        assert not thread.is_alive()


def test_async_environments_share_one_loop_and_may_exit(tmp_path):
    more = """
    everyone = asyncio.Barrier(32)
    def __init__(self): self.loop = asyncio.get_running_loop()
    async def step(self, action):
        if action == "exit": sys.exit()
        await asyncio.wait_for(self.everyone.wait(), 60)
        return Observation("", done=True, success=self.loop is asyncio.get_running_loop())
"""
    assert "SystemExit" in play(saved(tmp_path, more), ["exit"], "env.reply=text")[0][0].error
    assert all(episode.success for episode in play(saved(tmp_path, more), ["hi"], count=32)[0])


@pytest.mark.slow
@pytest.mark.parametrize("context", ["window", "conversation"])
def test_a_prompt_file_words_a_built_in_environment_however_it_was_saved(tmp_path, context):
    (file := tmp_path / "mine.jinja").write_bytes(
        "\ufeffStep {{ steps }}:\r\n{{ task }} é{{ observation[:0] }}\r\n".encode()
    )
    settings = ["env.data=generated", f"env.prompt={file}", f"env.context={context}", "env.max_steps=2"]
    (episode,), engine = play("alfworld", ["<think></think><action>look</action>"], *settings)
    assert prompts(engine)[1].endswith(f"user\nStep 1:\n{episode.goal} é<|end|>\n<|im_start|>assistant\n")
    file.write_text("\n{% if %}")
    with pytest.raises(ConfigError, match=r"env.prompt: .*line 2"):
        play("alfworld", [""], *settings)
