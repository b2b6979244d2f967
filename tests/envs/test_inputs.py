"""Prompts, recorded episodes and random state, as users really write and use them."""

import json

import pytest

import envs
from envs.recorded import recorded
from t2spo_ray.config import EnvConfig
from t2spo_ray.errors import ConfigError, DataError

SEEDING = """
import random
import numpy as np
from envs import Observation

class Dice:
    def tasks(self, split):
        return ["1"]
    def reset(self, task):
        if task:
            random.seed(int(task))
            np.random.seed(int(task))
        return Observation("Roll.")
    def step(self, action):
        return Observation(f"{random.random()} {np.random.rand()}")
"""


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("", "never shows"),
        ("{{ task }} {# {{ observation }} #}", "never shows"),
        ("You see: {observation}", r"has \{observation\}, which stays as it is. Write \{\{ observation \}\}"),
        ("{task} {{ observation }}", r"has \{task\}"),
    ],
)
def test_a_prompt_that_would_show_the_policy_nothing_is_refused(tmp_path, template, message):
    (tmp_path / "prompt.jinja").write_text(template)
    with pytest.raises(ConfigError, match=message):
        envs.load(EnvConfig(name="recall", prompt=f"{tmp_path}/prompt.jinja"))


def test_a_mistyped_split_is_refused_by_its_line(tmp_path):
    record = {"game": "a", "success": True, "steps": [{"obs": "A safe.", "action": "open"}]}
    (file := tmp_path / "a.jsonl").write_text("\n".join(json.dumps(record | {"split": s}) for s in ("Test", "trian")))
    with pytest.raises(DataError, match="line 2 has the split 'trian'"):
        list(recorded(str(file)))


def test_episodes_that_seed_the_global_generators_do_not_share_them(tmp_path):
    (file := tmp_path / "dice.py").write_text(SEEDING)
    alone, first, second = (envs.make(str(file)) for _ in range(3))
    alone.reset("1")
    expected = [alone.step("roll").text for _ in range(2)]
    first.reset("1")
    second.reset("1")
    assert [(first.step("roll").text, second.step("roll").text) for _ in range(2)] == [
        (each, each) for each in expected
    ]
    assert expected[0] != expected[1]


def test_environments_that_seed_nothing_still_draw_apart(tmp_path):
    (file := tmp_path / "dice.py").write_text(SEEDING)
    first, second = (envs.make(str(file)).step("roll").text.split() for _ in range(2))
    assert not {*first} & {*second}
