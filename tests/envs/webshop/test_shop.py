"""What the recordings do not reach: odd queries, odd products, prompts, and the scripted shopper."""

import json
import math
import random
import re
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import envs
from envs import Turn
from envs.webshop import index
from envs.webshop.analysis import analyse
from envs.webshop.pages import parse_action
from envs.webshop.reward import alike
from t2spo_ray.config import EnvConfig
from t2spo_ray.errors import DataError
from tests.shops import item, sample, shop_files, write


@pytest.fixture(scope="module")
def env_spec():
    return envs.load(EnvConfig(name="webshop", data=str(sample())))


def shop_of(folder, *items):
    env = envs.make("webshop", data=write(folder, shop_files(items)))
    env.reset("0")
    return env


def visit(env_spec, task, choose, steps=15):
    env, past = env_spec.make(), []
    now = env.reset(task)
    while not now.done and len(past) < steps:
        yield past, now
        past = [*past, Turn(now.text, choose(past, now), now.actions)]
        now = env.step(past[-1].action)
    yield past, now


@given(st.text("ab[]\n ", max_size=12))
def test_actions_are_parsed_as_upstreams_pattern_does(action):
    match = re.match(r"(.+)\[(.+)\]", action)
    assert parse_action(action) == (match.groups() if match else ("", ""))


@pytest.mark.parametrize(
    ("text", "terms"),
    [  # each as Lucene 8.11 analyses it
        ("Men\u2019s T-Shirts, 3.5mm 1,000 a_b _ u.s.a.", "men t shirt 3.5mm 1,000 a_b u.s.a"),
        ("generously agreed sensibly apologies hopping", "gener agre sensibl apolog hop"),
        ("★★ ® 连衣裙 カタカナabc", "★ ★ ® 连 衣 裙 カタカナ abc"),
        ("👍🏽👨\u200d👩\u200d👧 🇺🇸🇺 1\ufe0f\u20e3", "👍🏽 👨\u200d👩\u200d👧 🇺🇸 1\ufe0f\u20e3"),
        ("x" * 300, f"{'x' * 255} {'x' * 45}"),
    ],
)
def test_terms_beyond_the_catalogue(text, terms):
    assert analyse(text) == terms.split(" ")


@given(st.lists(st.lists(st.sampled_from("bcdefg"), max_size=23), min_size=1, max_size=9), st.text("bcdz ", max_size=9))
def test_search_equals_the_textbook_formula(tmp_path_factory, documents, query):
    folder = tmp_path_factory.mktemp("index")
    index.build_index(map(" ".join, documents), folder)
    filled, expected = [words for words in documents if words], Counter()
    for term in query.split():
        holders = [number for number, words in enumerate(documents) if term in words]
        for number in holders:
            norm = 0.9 * (0.6 + 0.4 * len(documents[number]) * len(filled) / sum(map(len, filled)))
            idf = math.log(1 + (len(filled) - len(holders) + 0.5) / (len(holders) + 0.5))
            expected[number] += idf * (count := documents[number].count(term)) / (count + norm)
    found, scores = index.Index(folder, np.arange(len(documents))).search(query, 50)
    assert dict(zip(found.tolist(), scores, strict=True)) == pytest.approx(dict(expected), rel=1e-5)


def test_ties_go_by_asin_also_at_the_fiftieth_place(tmp_path):
    asins = [f"B{number:09d}" for number in random.Random(0).sample(range(70), 70)]
    catalogue = shop_of(tmp_path, *map(item, asins)).catalogue
    assert [catalogue.product(number).asin for number in catalogue.search("mug", None)] == sorted(asins)[:50]


@pytest.mark.parametrize("query", ["<a> easy clean", "<c>", " ".join(f"w{n}" for n in range(1025))], ids=len)
def test_a_query_that_crashes_upstream_is_an_invalid_action(env_spec, query):
    env = env_spec.make()
    env.reset("0")
    env.step("search[shirt]")
    results = env.step("click[next >]")
    product = env.step(results.actions[3])
    assert env.step(f"search[{query}]") == product
    assert env.step("click[< prev]") == results


def test_a_random_search_depends_on_the_task_alone(env_spec):
    def listed(task):
        env = env_spec.make()
        env.reset(task)
        return env.step("search[<r>]").actions

    assert listed("1") == listed("1") != listed("2")


def test_options_that_clash_and_texts_that_are_blank(tmp_path):
    options = {"Size": ["A/B", "Description", "same"], "Color": ["same", "<i>'"]}
    env = shop_of(tmp_path, item(options=options, full_description=" \n", small_description="", pricing="$1,200 - $5"))
    assert "Red Mug [SEP] $1200.0 to $5.0" in env.step("search[mug]").text
    assert env.step("click[B000000001]").actions[5:] == ["click[buy now]", "click[a | b]", "click[same]", "click[<i>']"]
    assert env.step("click[description]").text.endswith("< Prev")
    for action in ("< prev", "a | b", "same", "features"):
        page = env.step(f"click[{action}]")
    assert page.text.endswith("< Prev [SEP] ")
    env.step("click[< prev]")
    assert '{"color": "same", "size": "a | b"}' in env.step("click[buy now]").text


def test_products_that_upstream_drops(tmp_path):
    catalogue = shop_of(tmp_path, item("nan"), item("B" * 11), item(name="First"), item(name="Second")).catalogue
    assert (len(catalogue), catalogue.product(0).title) == (1, "First")


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [("x-large", "('size', 'xx-large')", False), ("large", "('size', 'x-large')", True), ("é", "é", False)],
)
def test_fuzzy_matches(first, second, expected):
    assert alike(first, second) is expected


@pytest.mark.parametrize("task", ["6910", "-1", "x", "", "1.0", "9" * 5000], ids=len)
def test_an_unknown_task(env_spec, task):
    with pytest.raises(DataError, match="Unknown WebShop task"):
        env_spec.make().reset(task)


def test_a_split_that_is_unknown_or_empty(env_spec):
    with pytest.raises(DataError, match="train, valid, test"):
        env_spec.checked_tasks("valid_seen")
    with pytest.raises(DataError, match=r"only 13 human goals.*full catalogue"):
        envs.make("webshop", data=sample(), goals="human").tasks("train")


def test_episodes_share_one_catalogue_and_nothing_else(env_spec):
    """AgentGym#62"""
    first, second = env_spec.make(), env_spec.make()
    home = first.reset("1")
    second.reset("2")
    second.step("search[shirt]")
    assert first.catalogue is second.catalogue
    assert first.step("") == home


def test_the_scripted_shopper_mostly_wins_with_commands_on_offer(env_spec):
    prompter, teacher, wins = env_spec.prompter_type("compact", 2, think=False), env_spec.teacher(None, None, None), 0
    for task in env_spec.checked_tasks("train")[:200]:
        *states, (_, last) = visit(env_spec, task, teacher)
        assert all(teacher(past, now) in prompter.choices(past, now) for past, now in states)
        wins += last.success
    assert wins > 120


@pytest.mark.parametrize("style", ["full", "compact"])
@given(seed=st.integers(0, 10**6))
def test_the_state_knows_the_options_that_a_purchase_would_have(env_spec, style, seed):
    prompter, rng = env_spec.prompter_type(style, 2, think=True), random.Random(seed)

    def wander(past, now):
        return rng.choice([*prompter.choices(past, now), "nonsense", "search[shirt]"][1:])

    states = list(visit(env_spec, str(seed % 6910), wander, steps=30))
    assert all(prompter.prompt(past, now) for past, now in states[:-1])
    if states[-1][1].done:
        bought = json.loads(states[-1][1].text.split(" [SEP] ")[8])
        deeds = [deed for deed in prompter.deeds(*states[-2]) if not deed.endswith("not chosen")]
        assert sorted(deeds) == sorted(f"{name}: {value}" for name, value in bought.items())


def test_the_shared_prompt_has_the_page_and_its_commands_before_the_history(env_spec):
    actions = iter(["search[Shirt]", "click[nothing]"])
    *_, (past, now) = visit(env_spec, "0", lambda *_: next(actions), steps=2)
    prompter = type(env_spec.prompter(think=True))("shared", 2, think=True)
    page, history = prompter.prompt(past, now).split("What you saw and typed")
    assert prompter.scene(now.text) in page and all(action in page for action in prompter.shown_actions(now))
    assert "(the same page as after this action)\n> click[nothing]" in history


def test_the_full_prompt(env_spec):
    actions = iter(["search[Shirt]", "click[nothing]", "click[next >]"])
    *_, (past, now) = visit(env_spec, "0", lambda *_: next(actions), steps=3)
    prompter = env_spec.prompter(think=True)
    prompt = prompter.prompt(past, now)
    assert (
        prompt.count(env_spec.make().goal("0").instruction) == prompt.count("Page 1 (") == prompt.count("Page 2 (") == 1
    )
    assert "Observation 2: (the same page as next)\nAction 2: click[nothing]" in prompt
    admitted = [prompter.admits(action, now) for action in ("search[x]", "click[< Prev]", "click[search]", "buy")]
    assert admitted == [True, True, False, False]
