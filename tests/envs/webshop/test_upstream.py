"""Exact equality with what was recorded from upstream."""

import json
import lzma

import numpy as np
import pytest

import envs
from envs.webshop.analysis import STOP_WORDS, analyse
from envs.webshop.reward import COLOURS
from tests.shops import recorded, sample


@pytest.fixture(scope="module")
def env():
    return envs.make("webshop", data=sample())


@pytest.fixture(scope="module")
def asins(env):
    return [env.catalogue.product(number).asin for number in range(len(env.catalogue))]


def commands(available):
    return ["search[<your query>]"] * available["has_search_bar"] + [f"click[{x}]" for x in available["clickables"]]


@pytest.mark.parametrize(
    ("name", "prefix"), [("seed233", ""), ("verl_agent_seed0", "0:"), ("verl_agent_seed1000", "1000:")]
)
def test_goals(env, asins, name, prefix):
    expected = recorded(f"goals_{name}.jsonl")
    assert len(expected) == len(env.catalogue.goals["synthetic"]) == 6910
    for index, theirs in enumerate(expected):
        ours = env.goal(f"{prefix}{index}")
        assert [asins[ours.product], ours.instruction, ours.attributes, ours.options, ours.price_limit] == [
            theirs[key] for key in ("asin", "instruction_text", "attributes", "goal_options", "price_upper")
        ]


def test_prices(env, asins):
    prices = env.catalogue.goals["synthetic"].draw().prices.tolist()
    assert dict(zip(asins, prices, strict=True)) == recorded("prices_seed233.json")


def test_terms(env, asins):
    ours = {asin: analyse(env.catalogue.product(number).document) for number, asin in enumerate(asins)}
    assert ours == recorded("analysed_documents.json")


def test_word_lists():
    words = json.loads((sample() / "word_lists.json").read_bytes())
    assert (words["reward_colors"], words["lucene_stop_words"]) == (COLOURS, sorted(STOP_WORDS))


def test_searches(env, asins):
    searches = recorded("search.jsonl")
    assert len(searches) == 300
    for search in searches:
        found, scores = env.catalogue.index.search(search["query"], 50)
        assert [asins[number] for number in found] == search["asins"], search["query"]
        np.testing.assert_allclose(scores, search["scores"], atol=1e-4, rtol=0)  # recorded to four decimals


def test_episodes(env):
    episodes = recorded("episodes.jsonl")
    assert len(episodes) == 200
    for episode in episodes:
        now = env.reset(str(episode["goal_index"]))
        assert (now.text, now.actions) == (episode["observation"], commands(episode["available_actions"]))
        for step in episode["steps"]:
            now = env.step(step["action"])
            assert (now.text, now.actions) == (step["observation"], commands(step["available_actions"]))
            assert (now.reward, now.done, now.success) == (step["reward"], step["done"], step["reward"] == 1)


def test_rewards(env, asins):
    purchases, prices = recorded("rewards.jsonl"), recorded("prices_seed233.json")
    assert len(purchases) == 3000
    for purchase in purchases:
        goal, asin = env.goal(str(purchase["goal_index"])), purchase["asin"]
        score = env.catalogue.score(goal, asins.index(asin), [*purchase["options"].values()], prices[asin])
        assert score == purchase["reward"], purchase


def test_the_fixed_splits_share_only_a_goal_that_the_catalogue_lists_twice(env):
    splits = {name: env.tasks(name) for name in ("test", "valid", "train")}
    assert [*splits["test"], *splits["valid"], *splits["train"]] == [str(index) for index in range(6910)]
    assert [len(tasks) for tasks in splits.values()] == [500, 1000, 5410]
    ((product, *_),) = identities(env, splits["test"]) & identities(env, splits["train"])
    assert any(len({*values}) < len(values) for values in env.catalogue.product(product).options.values())


@pytest.mark.slow
def test_verl_agents_shuffles_leak():
    env = envs.make("webshop", data=sample(), shuffle="verl-agent")
    train, test = env.tasks("train"), env.tasks("test")
    assert (train[:2], train[-1], len(train)) == (["0:500", "1:500"], "15:6909", 16 * 6410)
    assert (test[0], test[129], len(test)) == ("1000:0", "1001:129", 500)
    assert identities(env, test) <= identities(env, train)


def test_human_goals(asins):
    env = envs.make("webshop", data=sample(), goals="human")
    written = json.loads(lzma.decompress((sample() / "items_human_ins.json.xz").read_bytes()))
    assert len(env.tasks("test")) == 13
    for task in env.tasks("test"):
        goal = env.goal(task)
        (entry,) = written[asins[goal.product]]
        assert goal.instruction.partition(", and price lower than ")[0] == entry["instruction"].strip(".")
        assert (goal.attributes, goal.options) == (entry["instruction_attributes"], entry["instruction_options"])
        assert env.catalogue.score(goal, goal.product, [], 0.0) < 1 or not goal.options


def identities(env, tasks):
    return {(goal.product, *goal.options.items()) for goal in map(env.goal, tasks)}
