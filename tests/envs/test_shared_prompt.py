"""`env.prompt=shared` says all that `full` does."""

import random
import re

from hypothesis import given
from hypothesis import strategies as st

import envs
from envs import Turn
from t2spo_ray.config import EnvConfig

SPECS = [envs.load(EnvConfig(data="generated", prompt=style)) for style in ("full", "shared")]
GAME = SPECS[0].make()


def listed(heading, prompt):
    return {
        line
        for block in re.findall(rf"{heading}:\n((?:(?!Not admissible).+\n)+)", prompt)
        for line in block.splitlines()
    }


@given(st.integers(0, 1000))
def test_the_commands_and_the_history_can_be_read_back_and_the_rooms_list_comes_first(seed):
    rng, past, now, openings = random.Random(seed), [], GAME.reset(GAME.tasks("train")[seed]), set()
    full, shared = (spec.prompter(think=True) for spec in SPECS)
    while not now.done and len(past) < 12:
        prompt = shared.prompt(past, now)
        barred = {*"".join(re.findall(r"Not admissible now: (.*)", prompt)).split(", ")}
        commands = listed("Admissible at every step", prompt) - barred | listed("Also admissible now", prompt)
        assert commands == {*full.shown_actions(now)}
        told = [*full.state(past, now).values()][::3] + [
            text for t in full.recent(past, now) for text in (t.observation, t.action)
        ]
        assert all(text in prompt for text in told) and f"Step {len(past) + 1}." in prompt
        openings.add(prompt.split("You observe now")[0])
        past.append(Turn(now.text, action := rng.choice(now.actions), now.actions))
        now = GAME.step(action)
    assert len(openings) == 1 and "go to" in openings.pop()
