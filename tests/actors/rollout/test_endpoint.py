"""The endpoint, as the official client sees it. Each test's agent is a function."""

import asyncio
import http.client
import json
import time
from contextlib import suppress
from functools import partial
from urllib.parse import urlsplit

import openai
import pytest

from actors.rollout.agents.session import Session
from actors.rollout.env_calls import EnvCrash
from actors.rollout.limits import PromptTooLong
from envs import Outcome
from t2spo_ray.errors import ConfigError
from tests import chats
from tests.chats import call, has, spelled
from tests.servers import free_ports

ADD = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture
def play(tmp_path):
    return partial(chats.play_function, tmp_path)


def client(endpoint, kind=openai.OpenAI, **options):
    return kind(**{"base_url": endpoint.base_url, "api_key": endpoint.api_key} | options)


def ask(endpoint, messages=HELLO, **options):
    return client(endpoint).chat.completions.create(model="any", messages=messages, **options)


def test_each_call_is_a_step_whose_ids_come_back_in_later_prompts(play):
    def agent(endpoint):
        assert [model.id for model in client(endpoint).models.list()] == [endpoint.model]
        messages = [{"role": "developer", "content": [{"type": "text", "text": "Be kind."}]}, *HELLO]
        answers.append(ask(endpoint, messages, tools=ADD))
        (made,) = (message := answers[0].choices[0].message).tool_calls
        assert (message.content, made.function.name, json.loads(made.function.arguments)) == ("So.", "add", {"a": 1})
        answers.append(
            ask(endpoint, [*messages, message, {"role": "tool", "tool_call_id": made.id, "content": "2"}], tools=ADD)
        )
        return Outcome(0.5, True, {"turns": 2})

    answers = []
    episode, engine = play(agent, ["So. " + call("add", '{ "a" :1}'), "It is 2."])
    first, second = episode.steps
    assert [answer.choices[0].finish_reason for answer in answers] == ["tool_calls", "stop"]
    assert second.prompt.tolist()[: len(first.prompt) + len(first.reply.ids)] == [*first.prompt, *first.reply.ids]
    assert engine.chat.tokenizer.decode(first.prompt).startswith("<|im_start|>system\nBe kind.")
    assert (answers[1].usage.prompt_tokens, answers[1].usage.completion_tokens) == (len(second.prompt), 9)
    assert [(s.observation, s.action, s.reward) for s in episode.steps] == [
        ("hello", "add(a=1)", 0),
        ("2", "It is 2.", 0.5),
    ]
    assert (episode.ending, episode.score, episode.info) == ("success", 0.5, {"turns": 2})


def test_a_stream_adds_up_to_the_whole_answer(play):
    async def agent(endpoint):
        options = {"model": "any", "messages": HELLO, "tools": ADD}
        async with client(endpoint, openai.AsyncOpenAI) as asking:
            whole = await asking.chat.completions.create(**options)
            async with asking.chat.completions.stream(**options, stream_options={"include_usage": True}) as stream:
                added = await stream.get_final_completion()
        made = [
            [(c.function.name, c.function.arguments) for c in each.choices[0].message.tool_calls]
            for each in (whole, added)
        ]
        return made[0] == made[1] and len(made[0]) == 2 and added.usage == whole.usage

    assert play(agent, [call("add", "{}") + call("add", '{"a": "é"}')])[0].success


def test_stop_strings_and_a_token_limit_end_sampling(play):
    def agent(endpoint):
        stopped = ask(endpoint, stop=["\nObservation:", "never"]).choices[0]
        assert (stopped.message.content, stopped.finish_reason) == ("hello there", "stop")
        short = ask(endpoint, [*HELLO, stopped.message, *HELLO], max_completion_tokens=3).choices[0]
        return (short.message.content, short.finish_reason) == ("hel", "length")

    episode, engine = play(agent, ["hello there\nObservation: made up"])
    assert episode.success and episode.steps[0].text == "hello there\nObservation:"
    assert has(episode.steps[1].prompt, spelled(engine.chat, "hello there"))


def test_a_rewritten_history_is_encoded_as_the_agent_wrote_it(play):
    def agent(endpoint):
        ask(endpoint)
        ask(endpoint, [*HELLO, {"role": "assistant", "content": "what is"}, *HELLO])
        return bool(ask(endpoint, [*HELLO, *HELLO, {"role": "assistant", "content": "hello there"}, *HELLO]))

    episode, engine = play(agent)
    assert "assistant\nwhat is<|end|>" in engine.chat.tokenizer.decode(episode.steps[1].prompt)
    assert has(episode.steps[2].prompt, spelled(engine.chat, "hello there"))


@pytest.mark.slow
def test_calls_in_parallel_are_steps_and_a_clients_retry_is_none(play, monkeypatch):
    retried = asyncio.Event()

    async def complete(session, request, body, *, is_retry, plain=Session.complete):
        if is_retry:
            retried.set()
        return await plain(session, request, body, is_retry=is_retry)

    async def generate(engine, request, plain=chats.Scripted.generate):
        if len(engine.requests) == 3:
            await retried.wait()
        return await plain(engine, request)

    monkeypatch.setattr(Session, "complete", complete)
    monkeypatch.setattr(chats.Scripted, "generate", generate)

    async def agent(endpoint):
        async with client(endpoint, openai.AsyncOpenAI) as asking:
            await asyncio.gather(*(asking.chat.completions.create(model="any", messages=HELLO) for _ in range(3)))
            impatient = asking.with_options(timeout=0.5, max_retries=8)
            answer = await impatient.chat.completions.with_raw_response.create(model="any", messages=HELLO * 2)
        return answer.retries_taken > 0

    episode, engine = play(agent)
    assert episode.success and len(episode.steps) == len({request.seed for request in engine.requests}) == 4


def test_sampling_settings_are_overruled_and_those_that_an_agent_relies_on_are_refused(play):
    refused = {"n": 2, "logit_bias": {"1": 5}, "tool_choice": "required"}
    refused |= {"logprobs": True, "max_tokens": 0, "messages": []}

    def agent(endpoint):
        for name, value in refused.items():
            with pytest.raises(openai.BadRequestError) as error:
                ask(endpoint, **{name: value})
            assert (error.value.param, error.value.type) == (name, "invalid_request_error")
        with pytest.raises(openai.BadRequestError):
            ask(endpoint, [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}])
        with pytest.raises(openai.NotFoundError, match="only /chat/completions, /responses"):
            client(endpoint).embeddings.create(model="any", input="hello")
        return bool(ask(endpoint, temperature=0, top_p=0.1, seed=1, n=1))

    episode, engine = play(agent)
    assert len(episode.steps) == 1 and engine.requests[0].temperature == 1


def test_a_wrong_key_and_that_of_a_finished_episode_are_refused(play):
    def agent(endpoint):
        for key in ["wrong", *keys]:
            with pytest.raises(openai.AuthenticationError) as error:
                client(endpoint, api_key=key).chat.completions.create(model="any", messages=HELLO)
            assert error.value.code == "invalid_api_key"
        keys.append(endpoint.api_key)
        models.add(endpoint.model)
        return bool(ask(endpoint)) and urlsplit(endpoint.base_url).hostname == "127.0.0.1"

    keys, models = [], set()
    assert play(agent, ["hi"], "rollout.concurrency=1", count=2)[0].success and len({*keys}) == len(models) == 2


def test_an_oversized_request_is_refused_before_it_is_sent(play):
    def agent(endpoint):
        connection = http.client.HTTPConnection(urlsplit(endpoint.base_url).netloc, timeout=60)
        headers = {"Authorization": f"Bearer {endpoint.api_key}", "Content-Length": str(10**10)}
        connection.request("POST", "/v1/chat/completions", b" " * 400_000, headers)
        answer = connection.getresponse()
        assert (answer.status, json.load(answer)["error"]["code"]) == (413, "context_length_exceeded")
        return bool(ask(endpoint))

    assert play(agent)[0].success


def test_a_limit_of_ours_cuts_the_episode_off_and_is_no_fault(play):
    def agent(endpoint):
        messages = [*HELLO]
        while True:
            try:
                messages += [ask(endpoint, messages).choices[0].message, *HELLO]
            except openai.BadRequestError as error:
                codes.append(error.code)
                raise

    codes = []
    by_steps, _ = play(agent, ["hi"], "env.max_steps=3")
    by_tokens, _ = play(agent, ["hi"], "rollout.max_prompt_tokens=40", "algorithm.name=ppo")
    assert codes == ["step_limit_reached", "context_length_exceeded"]
    assert (by_steps.ending, len(by_steps.steps), by_steps.overflowed) == ("truncated", 3, False)
    assert (by_tokens.ending, by_tokens.overflowed, bool(by_tokens.cut_off)) == ("truncated", True, True)
    with pytest.raises(PromptTooLong):
        play(agent, ["hi"], "rollout.max_prompt_tokens=2")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "fault"),
    [
        (lambda _: 1 / 0, "ZeroDivisionError"),
        (lambda _: time.sleep(8), "made no call"),
        (lambda _: True, "without calling"),
    ],
)
def test_an_agent_that_raises_or_hangs_before_a_call_is_an_environment_fault(play, agent, fault):
    with pytest.raises(EnvCrash, match=fault):
        play(agent, ["hi"], *["rollout.hang_seconds=1"] * (fault == "made no call"))


def test_an_agent_that_raises_after_a_reply_has_failed(play):
    episode, _ = play(lambda endpoint: int(ask(endpoint).choices[0].message.content))
    assert (episode.ending, episode.steps[0].malformed) == ("failure", True) and "ValueError" in episode.error


def quietly(request):
    """An agent that asks once, makes the request, and hides any error."""

    def agent(endpoint):
        with suppress(Exception):
            ask(endpoint)
            request(endpoint)
        return False

    return agent


IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]
BAD_SCHEMA = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"$ref": "#/nowhere"}}}
REFUSALS = {
    "logit_bias": lambda e: ask(e, logit_bias={"1": 5}),
    "/v1/embeddings": lambda e: client(e).embeddings.create(model="any", input="hello"),
    "must be inline": lambda e: ask(e, IMAGE),
    "nowhere": lambda e: ask(e, response_format=BAD_SCHEMA),
    "among the tools": lambda e: ask(e, tools=ADD, tool_choice={"type": "function", "function": {"name": "no"}}),
    "resp_0": lambda e: client(e).responses.create(model="any", input="hello", previous_response_id="resp_0"),
    "no system": lambda e: ask(e, [{"role": "system", "content": "Be kind."}, *HELLO]),
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_a_refusal_that_the_agent_hides_is_a_fault_that_names_its_cause(play, cause):
    words = chats.chat()
    strict = "{{ raise_exception('no system') if messages[0].role == 'system' }}"
    words.tokenizer.chat_template = strict + words.tokenizer.chat_template
    episode, _ = play(quietly(REFUSALS[cause]), words=words, set_aside=True)
    assert cause in episode.fault and not episode.steps


def test_a_bug_of_ours_is_a_fault_too(play, monkeypatch):
    monkeypatch.setattr("actors.rollout.agents.apis.chat.answer", lambda *_: 1 / 0)
    assert "ZeroDivisionError" in play(quietly(ask), set_aside=True)[0].fault


def test_a_refusal_is_no_fault_once_the_same_has_been_asked_in_another_way(play):
    def falling_back(endpoint, then=HELLO):
        with suppress(openai.NotFoundError):
            client(endpoint).files.list()
        with suppress(openai.BadRequestError):
            ask(endpoint, logprobs=True)
        return not ask(endpoint, then)

    assert play(falling_back)[0].ending == "failure"
    with pytest.raises(EnvCrash, match="logprobs"):
        play(partial(falling_back, then=[{"role": "user", "content": "Never mind."}]))


def test_a_hidden_refusal_that_the_policy_led_to_is_no_fault(play):
    garbled = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "add", "arguments": "{1 +"}}]}
    assert play(quietly(lambda e: ask(e, [*HELLO, garbled, *HELLO])))[0].ending == "failure"
    assert play(quietly(ask), ["hi"], "env.max_steps=1")[0].ending == "truncated"
    episode, _ = play(quietly(lambda e: ask(e, HELLO * 9)), ["hi"], "rollout.max_prompt_tokens=40")
    assert (episode.ending, episode.overflowed) == ("truncated", True)
    with pytest.raises(PromptTooLong):
        play(quietly(ask), ["hi"], "rollout.max_prompt_tokens=2")


def test_a_conversation_takes_linear_space_also_when_sub_agents_take_turns(play):
    def agent(endpoint):
        histories = [[{"role": "user", "content": name}] for name in "ab"]
        with client(endpoint) as asking:
            for messages in histories * 12:
                messages += [asking.chat.completions.create(model="any", messages=messages).choices[0].message, *HELLO]
        return True

    episode, engine = play(agent, ["hi"], "env.max_steps=24")
    assert [step.prompt.tolist() for step in episode.steps] == [each.prompt.ids.tolist() for each in engine.requests]
    assert sum(len(step.shared_prompt.added) for step in episode.steps) <= 2 * len(episode.steps[-1].prompt)


@pytest.mark.slow
def test_a_slow_policy_is_no_hang_and_its_error_is_not_the_agents(play):
    def broken(prompt):
        raise MemoryError

    assert play(lambda endpoint: bool(ask(endpoint)), ["hi"], "rollout.hang_seconds=2", seconds=3)[0].success
    with pytest.raises(MemoryError):
        play(lambda endpoint: bool(ask(endpoint)), broken, set_aside=True)


def test_a_proxy_in_the_environment_gets_no_request(play, monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_ports(1)[0]}")
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.setenv(name, "")
    assert play(lambda endpoint: bool(ask(endpoint)))[0].success


def test_what_does_not_apply_to_an_agent_is_refused(play):
    with pytest.raises(ConfigError, match=r"Agent.run gave a reward that is no finite number"):
        play(lambda endpoint: ask(endpoint) and "yes")
    with pytest.raises(ConfigError, match=r"env.system has no effect"):
        play(lambda _: True, ["hi"], "env.system=Hi")
