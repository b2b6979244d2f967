"""One contract for both engines. Starting vLLM is slow, so the module shares one of each, and one event loop."""

import asyncio
import json
import pickle
from dataclasses import replace
from types import SimpleNamespace

import jsonschema
import numpy as np
import pytest
import torch

from actors.rollout.engines import Request, make_engine
from benchmarks.arithmetic import counting
from learner.batching import Row
from t2spo_ray.modeling.call_formats import HERMES
from t2spo_ray.modeling.chat import Chat
from t2spo_ray.modeling.grammar import GrammarCompiler, calls_format, json_format
from t2spo_ray.prompt import Prompt
from t2spo_ray.runs.episode_file import encode_steps, read_episodes, step_table
from tests.helpers import Learner, assignments, buckets, episode, gap, rollout, small, steps, story

pytestmark = pytest.mark.slow

ROUNDING = 2e-4


@pytest.fixture(scope="module", params=["transformers", "vllm"])
def shared(request, policy):
    if request.param == "vllm":
        platforms = pytest.importorskip("vllm.platforms", reason="vLLM is not installed")
        if not platforms.current_platform.is_cpu():
            pytest.skip("these tests need a CPU build of vLLM")
    chat = Chat.load(policy)

    async def start():
        # A compiled graph must follow new weights too. The other tests of vLLM run it eagerly.
        config = small(f"rollout.engine={request.param}", "rollout.vllm.cpu_compile=true")
        return make_engine(policy, chat.stop_ids, config)

    with asyncio.Runner() as runner:
        engine = runner.run(start())
        yield SimpleNamespace(engine=engine, chat=chat, run=runner.run)
        engine.close()
        runner.run(asyncio.sleep(0))


@pytest.fixture
def bench(shared, policy):
    """The engine, back at the policy's first weights."""

    def play(config, version=0):
        return shared.run(rollout(policy, config, engine=shared.engine, version=version).collect(assignments(config)))

    def generate(*requests):
        async def together():
            return await asyncio.gather(*map(shared.engine.generate, requests))

        return shared.run(together())

    shared.run(shared.engine.load(buckets(Learner(policy, small()))))
    return SimpleNamespace(**vars(shared), play=play, generate=generate)


@pytest.mark.parametrize("constrained", ["true", "false"])
@pytest.mark.parametrize("temperature", [1.0, 0.6])
def test_with_unchanged_weights_the_ratio_is_one(bench, policy, constrained, temperature):
    """trl#4159, trl#6945. The policy's generation config asks for top-p, which must not apply."""
    config = small(f"rollout.constrained={constrained}", f"rollout.temperature={temperature}", "rollout.tasks=2")
    episodes = bench.play(config)
    assert gap(Learner(policy, config), episodes) < ROUNDING
    assert gap(Learner(policy, small("rollout.temperature=0.8")), episodes) > 0.05


@pytest.mark.parametrize("rank", [0, 4], ids=["full", "lora"])
def test_after_a_broadcast_the_engine_follows_the_learner(bench, policy, rank):
    """vllm#42125. Each round replays the same tasks, so a prefix cache that outlived the update would be hit."""
    config = small(f"learner.lora.rank={rank}", "learner.lr=2e-3", "rollout.constrained=false", "rollout.tasks=2")
    learner, rng = Learner(policy, config), np.random.default_rng(0)
    episodes = bench.play(config)
    for version in (1, 2):
        assert learner.train(episodes, rng.normal(size=len(steps(episodes))))["policy/sampler_gap_max"] < ROUNDING
        assert gap(learner, episodes) > 0.1
        if version == 2:
            bench.run(bench.engine.sleep())
        bench.run(bench.engine.load(buckets(learner)))
        episodes = bench.play(config, version)
        assert gap(learner, episodes) < ROUNDING


def test_an_episode_depends_on_its_seed_and_not_on_its_company(bench):
    """verl#3126"""
    options = ["rollout.constrained=false", "rollout.tasks=2"]
    together = story(bench.play(small(*options)))
    assert together == story(bench.play(small(*options, "rollout.concurrency=1")))
    assert len({str(steps) for *_, steps in together}) > 2


def test_constrained_replies_are_drawn_with_the_probabilities_they_report(bench, played):
    first = played[0].steps[0]
    texts = [f"<action>go to {place} 1</action>" for place in ("countertop", "shelf", "drawer")]
    choices = [bench.chat.encode_reply(text) for text in texts]
    replies = bench.generate(*(Request(Prompt(first.prompt), 2.0, seed, choices) for seed in range(1000)))
    chance = {tuple(reply.ids): np.exp(reply.logprobs.sum()) for reply in replies}
    assert set(chance) == set(choices)
    assert sum(chance.values()) == pytest.approx(1, abs=1e-4)
    for choice in choices:
        assert np.mean([tuple(reply.ids) == choice for reply in replies]) == pytest.approx(chance[choice], abs=0.06)


@pytest.mark.parametrize("temperature", [1.0, 0.6])
def test_under_a_grammar_replies_fit_it_and_the_ratio_is_one_also_after_storage(bench, policy, played, temperature):
    """trl#6945"""
    schema = {"type": "array", "items": {"enum": ["go", "look", 7]}, "minItems": 1, "maxItems": 2}
    tools = [{"function": {"name": "say", "parameters": {"properties": {"text": {"type": "string"}}}}}]
    answers = [json_format(schema), json_format({"type": "string"}), calls_format(tools, HERMES, several=True)]
    grammars = [GrammarCompiler(bench.chat).compile([answer]) for answer in answers] + [None]
    prompt = played[0].steps[0].prompt
    replies = bench.generate(
        *(Request(Prompt(prompt), temperature, seed, grammar=grammars[seed % 4]) for seed in range(32))
    )
    whole = [bench.chat.decode(reply.ids) for reply in replies[::4] if reply.ids[-1] in bench.chat.stop_ids]
    assert whole
    for text in whole:
        jsonschema.validate(json.loads(text), schema)
    assert all(bench.chat.decode(reply.ids).startswith("<tool_call>\n{") for reply in replies[2::4])

    made = episode(len(replies))
    made.steps[:] = [replace(step, prompt=prompt, reply=reply) for step, reply in zip(made.steps, replies, strict=True)]
    (stored,), _ = read_episodes(encode_steps(step_table([made])))
    assert [step.reply.allowed for step in stored.steps] == [reply.allowed for reply in replies]
    learner = Learner(policy, small(f"rollout.temperature={temperature}"))
    assert gap(learner, [stored]) < ROUNDING
    stored.steps[:] = [replace(step, reply=replace(step.reply, allowed=None)) for step in stored.steps]
    assert gap(learner, [stored]) > 1
    masks = [mask for reply in pickle.loads(pickle.dumps(replies)) for mask in reply.allowed or ()]
    assert len({*map(id, masks)}) == len({*masks}) < len(masks) / 2


def rambling(bench, prompt):
    """The request with the longest reply, of many at vLLM's highest temperature."""
    requests = [Request(Prompt(prompt), 2.0, seed) for seed in range(40)]
    return max(zip(requests, bench.generate(*requests), strict=True), key=lambda pair: len(pair[1].ids))[0]


def test_a_reply_ends_at_a_stop_token_or_at_the_limit(bench, played):
    request = Request(Prompt(played[0].steps[0].prompt), 0.0, 0)
    greedy, again = bench.generate(request, replace(request, seed=1))
    (wild,) = bench.generate(rambling(bench, request.prompt.ids))
    assert greedy.ids.tolist() == again.ids.tolist()
    assert [token in bench.chat.stop_ids for token in greedy.ids] == [False] * (len(greedy.ids) - 1) + [True]
    assert len(wild.ids) == len(wild.logprobs) == 24


def test_a_late_short_request_overtakes_a_long_one(bench, policy, played):
    prompts, order = [step.prompt for step in played[0].steps[:2]], []
    long, short = rambling(bench, prompts[0]), Request(Prompt(prompts[1]), 2.0, 0, [(7, 0), (8, 0)])

    async def ask(name, request, delay):
        for _ in range(delay):
            await asyncio.sleep(0)
        reply = await bench.engine.generate(request)
        order.append(name)
        return reply

    async def race():
        return await asyncio.gather(ask("long", long, 0), ask("short", short, 4))

    replies = bench.run(race())
    assert order == ["short", "long"]
    rows = [Row(Prompt(prompt), reply.ids, reply.allowed) for prompt, reply in zip(prompts, replies, strict=True)]
    expected = torch.cat(Learner(policy, small("rollout.temperature=2")).logprobs(rows))
    assert np.concatenate([reply.logprobs for reply in replies]) == pytest.approx(expected.numpy(), abs=ROUNDING)


def test_a_request_ends_at_its_own_limit_or_stop_with_the_tokens_that_it_would_have_had(bench):
    request = Request(Prompt(np.arange(5, 25, dtype=np.int32)), 2.0, 1)
    whole, short, stopped = bench.generate(
        request, replace(request, max_tokens=2), replace(request, stop=lambda ids: len(ids) == 3)
    )
    assert len(whole.ids) > 3
    assert (short.ids.tolist(), stopped.ids.tolist()) == (whole.ids[:2].tolist(), whole.ids[:3].tolist())
    assert stopped.logprobs == pytest.approx(whole.logprobs[:3], abs=ROUNDING)


@pytest.mark.parametrize("seed", range(3))
def test_a_cached_prefix_saves_its_tokens_changes_no_probability_and_goes_with_the_weights(policy, seed):
    config, rng = small("rollout.constrained=false"), np.random.default_rng(seed)
    learner, engine = Learner(policy, config), make_engine(policy, (), config)

    def drawn(count):
        return rng.integers(20, size=count, dtype=np.int32)

    async def ask(*prompts):
        with counting(passes := []):
            replies = await asyncio.gather(
                *(engine.generate(Request(Prompt(each), 1.0, 0, max_tokens=4)) for each in prompts)
            )
        expected = learner.logprobs(
            [Row(Prompt(prompt), reply.ids) for prompt, reply in zip(prompts, replies, strict=True)]
        )
        found = np.concatenate([reply.logprobs for reply in replies])
        np.testing.assert_allclose(found, torch.cat(expected), atol=ROUNDING)
        return replies[0].ids, sum(passes)

    async def converse():
        reply, cost = await ask(first := drawn(300))
        assert cost == 303
        assert (await ask(np.concatenate([first, reply, drawn(10)])))[1] == 11 + 3
        # A start that is too short to be worth reading from the cache is computed, once for both branches.
        for shared, own, computed in (40, 30, 40), (90, 200, 90), (200, 30, 0):
            branches = (np.concatenate([first[:shared], [token], drawn(own)]) for token in (20, 21))
            assert (await ask(*branches))[1] == computed + 2 * (1 + own + 3)
        await ask(first[:50], first[:50], first[:30])
        cuts = rng.integers(100, 300, size=5)
        await ask(first, drawn(200), *(np.concatenate([first[:cut], drawn(rng.integers(1, 60))]) for cut in cuts))
        await engine.load(buckets(learner))
        assert (await ask(first))[1] == 303

    asyncio.run(converse())
