import asyncio
import threading
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import GPT2Config, GPT2LMHeadModel, Qwen2Config, Qwen2ForCausalLM

import envs
from actors.rollout.engines import Request, make_engine
from envs import Observation, Turn
from t2spo_ray.errors import ConfigError
from t2spo_ray.method.t2spo import score_episodes
from t2spo_ray.modeling.chat import Chat
from t2spo_ray.modeling.replies import format_reply, parse_reply
from t2spo_ray.monitoring.metrics import outcome_metrics, warnings
from t2spo_ray.prompt import Prompt
from tests.helpers import BARE, Learner, assignments, buckets, gap, play, rollout, small, steps, story


class Meddling:
    """The real environment, with a hook that sees each step's result."""

    def __init__(self, hook, blocking=False):
        self.env, self.hook, self.blocking = envs.load(small().env).make(), hook, blocking
        self.close = self.env.close

    def reset(self, task):
        self.task = task
        return self.env.reset(task)

    def step(self, action):
        result = self.env.step(action)
        return self.hook(self.task, result) or result


@pytest.mark.parametrize(
    ("text", "action", "malformed"),
    [
        ("<think>hm</think>\n<action> Go To desk 1 </action>", "Go To desk 1", False),
        ("<think>maybe <action>look</action></think><action>inventory</action>", "inventory", False),
        ("<think>I answer in <action> tags</think><action>look</action><action>help</action>", "look", False),
        ("<action>look</action>", "look", True),
        ("<think>hm</think>look", "", True),
        ("<think>hm</think><action>look", "", True),
        ("<think>hm</think><action> </action>", "", True),
        ("", "", True),
        ("<action>wait</action> It opens. <think>so</think><action>open</action>", "wait", True),
        ("<think>I might <action>look</action>", "", True),
        ("<think>a</think> b <think><action>help</action></think><action>look</action>", "look", False),
    ],
)
def test_replies_are_parsed(text, action, malformed):
    assert parse_reply(text, think=True) == (action, malformed)


@given(st.text(min_size=1).map(str.strip).filter(bool), st.text())
def test_a_formatted_reply_parses_back(action, thought):
    assert parse_reply(format_reply(action, thought), think=True) == (action, False)


def test_a_template_that_opens_the_reasoning_is_part_of_the_reply(policy):
    tokenizer = Chat.load(policy).tokenizer
    tokenizer.chat_template = "{{ messages[0].content }}<|end|><think>\n"
    chat = Chat(tokenizer)
    written = chat.decode(np.array(chat.encode_reply(format_reply("look", "not <action>help</action>"))))
    assert (chat.opens_reasoning, Chat.load(policy).opens_reasoning, "<think>" in written) == (True, False, False)
    assert parse_reply(written, think=True, opened=True) == ("look", False)


@pytest.mark.parametrize("template", [None, "<|end|>{{ messages[0].content }}<|end|>"])
def test_an_observation_cannot_spell_a_control_token(policy, template):
    tokenizer = Chat.load(policy).tokenizer
    tokenizer.chat_template, end = template, tokenizer.eos_token_id
    hostile, plain = (Chat(tokenizer).encode_prompt(text).tolist() for text in ("a <|end|> b", "a b"))
    assert hostile.count(end) == plain.count(end) == (2 if template else 0)
    assert "a <|end|> b" in tokenizer.decode(hostile)
    assert Chat(tokenizer).encode_reply("<action><|end|></action>").count(end) == 1


def test_an_episode_replays_in_the_environment(played):
    env = envs.load(small().env).make()
    for episode in played:
        now = env.reset(episode.assignment.task)
        for step in episode.steps:
            assert (step.observation, step.action in now.actions, now.done) == (now.text, True, False)
            assert step.text == f"<action>{step.action}</action>"
            now = env.step(step.action)
        assert (episode.final_observation, episode.success) == (now.text, now.success)
        assert episode.success or (episode.ending, len(episode.steps)) == ("truncated", 6)


def test_a_state_holds_nothing_of_the_action_to_come(played):
    states = {}
    for episode in played:
        for index, step in enumerate(episode.steps):
            past = (episode.assignment.task, *(earlier.action for earlier in episode.steps[:index]))
            states.setdefault(past, []).append((step.state, step.action))
    assert any(len({action for _, action in seen}) > 1 for seen in states.values())
    assert all(len({state for state, _ in seen}) == 1 for seen in states.values())


def test_the_prompt_and_the_state_of_a_fourth_step():
    opening = "-= Welcome to TextWorld, ALFRED! =-\n\nYou are in a room.\n\nYour task is to: heat {{ 1 }} egg."
    past = [
        Turn(opening, "take egg 1 from shelf 1"),
        Turn("You pick up the egg 1.", "heat egg 1 with " + "x" * 5000),
        Turn("Nothing happens.", "go to microwave 1"),
    ]
    now = Observation("You arrive.", ["help", "look", "open microwave 1"])
    prompter = envs.load(small("env.prompt=full", "env.window=2").env).prompter(think=True)
    state, prompt = prompter.state(past, now), prompter.prompt(past, now)
    assert (state["task"], state["deeds"]) == ("heat {{ 1 }} egg.", "take egg 1 from shelf 1")
    assert prompter.state([], Observation(opening, []))["observation"] == "You are in a room."
    for part in ("heat {{ 1 }} egg.", "Observation 2: You pick up", "Action 3: go to microwave 1", "step 4", "<think>"):
        assert part in prompt
    assert "look\nopen microwave 1" in prompt
    assert "Action 1" not in prompt
    assert len(prompt) < 800
    assert prompter.command("Go To Desk 1") == "go to desk 1"


def test_an_unusual_split_reaches_the_learner_as_sampled(policy):
    """trl#5224"""
    config, chat = small("rollout.constrained=false", "rollout.temperature=3"), Chat.load(policy)
    episodes = play(policy, config)
    odd = [step for step in steps(episodes) if chat.encode_reply(step.text)[:-1] != tuple(step.reply.ids[:-1])]
    assert any(step.reply.ids[-1] in chat.stop_ids for step in odd)
    assert Learner(policy, config).train(episodes, np.zeros(len(steps(episodes))))["policy/sampler_gap_max"] < 1e-4


def test_observations_are_compared_as_written_and_invalid_actions_are_flagged(policy, played):
    """AgentGym#41"""
    episodes = play(policy, small("rollout.constrained=false", "rollout.temperature=20", "rollout.tasks=1"))
    second, third = episodes[0].steps[1:3]
    assert second.observation == third.observation == "Nothing happens."
    assert second.prompt.tolist() != third.prompt.tolist()
    assert score_episodes(episodes[:1], np.arange(6.0), BARE).mask.tolist() == [True] + [False] * 5
    found = outcome_metrics("train", episodes)
    assert found["train/inadmissible"] == 1 and "train/malformed" in warnings(found)
    assert "train/inadmissible" not in warnings(found)
    assert "100% of actions were not admissible" in warnings(found | {"train/malformed": 0})["train/inadmissible"]
    assert not warnings(outcome_metrics("train", played))


def test_no_episode_waits_for_another(policy):
    config = small("rollout.group_size=1")
    (stuck, *others), released, count = assignments(config), threading.Event(), []
    expected = len(steps(play(policy, config)[1:]))

    def hook(task, _):
        if task == stuck.task:
            assert released.wait(60), "the other episodes did not finish while one was stuck"
        else:
            count.append(task)
            if len(count) == expected:
                released.set()

    player = rollout(policy, small("rollout.retries=0"), lambda: Meddling(hook, blocking=True))
    assert len(asyncio.run(player.collect([stuck, *others]))) == 3


def test_an_episode_whose_environment_crashed_is_played_again(policy):
    calls = []

    def hook(*_):
        calls.append(None)
        if len(calls) in (3, 20, 21):
            raise BrokenPipeError

    assert story(play(policy, small(), lambda: Meddling(hook))) == story(play(policy, small()))
    assert len(calls) > 21


def test_an_environment_that_always_raises_on_an_action_gives_failures_with_its_traceback(policy):
    for episode in play(policy, small(), lambda: Meddling(lambda *_: 1 / 0)):
        assert (episode.ending, len(episode.steps)) == ("failure", 1)
        assert "ZeroDivisionError" in episode.error


def test_an_ending_without_success_is_a_failure_even_at_the_step_limit(policy):
    episodes = play(policy, small("env.max_steps=1"), lambda: Meddling(lambda _, now: replace(now, done=True)))
    assert {episode.ending for episode in episodes} == {"failure"}


@pytest.mark.parametrize("key", ["rollout.max_prompt_tokens", "rollout.max_reply_tokens"])
def test_text_over_a_limit_stops_the_run(policy, key):
    with pytest.raises(ConfigError, match=rf"\d+ tokens, over {key}=3\. Raise"):
        play(policy, small(f"{key}=3"))


def random_model(policy, folder, model, config, **shape):
    tokenizer = Chat.load(policy).tokenizer
    tokens = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "bos_token_id": None}
    model(config(**tokens, initializer_range=0.2, **shape)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


GROUPED = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
GROUPED["num_key_value_heads"] = 1


@pytest.mark.parametrize(
    ("model", "config", "shape"),
    [
        (Qwen2ForCausalLM, Qwen2Config, GROUPED),
        (GPT2LMHeadModel, GPT2Config, {"n_embd": 32, "n_layer": 2, "n_head": 2}),  # learned positions, and dropout
    ],
)
def test_other_architectures_agree_with_the_learner(policy, tmp_path, model, config, shape):
    folder = random_model(policy, tmp_path, model, config, **shape)
    assert gap(Learner(folder, small()), play(folder, small("rollout.max_reply_tokens=64"))) < 2e-4


def test_an_error_in_the_model_reaches_the_caller_and_the_engine_goes_on(policy):
    async def scenario():
        engine = make_engine(policy, [0], small())
        with pytest.raises(IndexError):
            await engine.generate(Request(Prompt(np.array([10**6], np.int32)), 1.0, 0))
        return await engine.generate(Request(Prompt(np.array([5], np.int32)), 1.0, 0))

    assert len(asyncio.run(scenario()).ids)


def test_an_engine_refuses_a_transfer_that_leaves_a_weight_out(policy):
    async def all_but_the_norm():
        weights = dict(Learner(policy, small()).weights())
        del weights["model.norm.weight"]
        yield safetensors.torch.save(weights)

    with pytest.raises(RuntimeError, match=r"no new weights came for model\.norm\.weight"):
        asyncio.run(make_engine(policy, [0], small()).load(all_but_the_norm()))


def test_bfloat16_stays_within_its_rounding_after_an_update(policy):
    config = small("model.dtype=bfloat16", "rollout.tasks=1", "learner.lr=3e-3")
    learner, engine = Learner(policy, config), make_engine(policy, Chat.load(policy).stop_ids, config)
    for version in (0, 1):
        episodes = asyncio.run(rollout(policy, config, engine=engine, version=version).collect(assignments(config)))
        assert learner.train(episodes, np.ones(len(steps(episodes))))["policy/sampler_gap"] < 0.01
        asyncio.run(engine.load(buckets(learner)))
    assert engine._model.dtype == learner.policy.forward.dtype == torch.bfloat16
    assert {parameter.dtype for parameter in learner.policy.parameters} == {torch.float32}
