"""The identity that each built-in environment gives a state."""

import random
from collections import defaultdict

import envs
from envs import Turn
from envs.alfworld import AlfWorld
from envs.alfworld.prompts import AlfWorldPrompter
from envs.webshop.prompts import WebShopPrompter
from t2spo_ray.config import GeneratorConfig
from tests.shops import item, shop_files, write


def identity_after(env, prompter, task, actions):
    past, now = [], env.reset(task)
    for action in actions:
        past.append(Turn(now.text, action, now.actions))
        now = env.step(action)
    return prompter.identity(past, now)


def test_alfworld_states_with_one_identity_have_their_objects_in_the_same_places_and_idling_changes_none():
    env, prompter = (
        AlfWorld("generated", generator=GeneratorConfig(receptacles=4, objects=2, train_games=6)),
        AlfWorldPrompter("compact", 0, think=False),
    )
    rng, places, steps = random.Random(0), defaultdict(set), 0
    for task in [*env.tasks("train")] * 8:
        past, now = [], env.reset(task)
        while not now.done and len(past) < 25:
            before = prompter.identity(past, now)
            past.append(Turn(now.text, action := rng.choice([*now.actions, "fly"]), now.actions))
            now, steps = env.step(action), steps + 1
            assert (prompter.identity(past, now) == before) == action.startswith(
                ("look", "inv", "exam", "help", "fly")
            ) or action.startswith(("use", "clean", "heat", "cool"))
            game = env._episode
            places[task, prompter.identity(past, now)].add(
                (game._held, now.done, *map(frozenset, game._contents.values()))
            )
    assert len(places) < steps / 3
    assert max(map(len, places.values())) == 1


def test_webshop_tells_chosen_options_apart_and_forgets_the_way_there(tmp_path):
    write(tmp_path, shop_files([item(f"B{at:09d}", options={"color": ["red", "blue"]}) for at in range(3)]))
    env, prompter = envs.make("webshop", data=tmp_path), WebShopPrompter("full", 0, think=False)

    def after(*clicks):
        return identity_after(env, prompter, "0", ["search[mug]", *(f"click[{each}]" for each in clicks)])

    first, second = "b000000000", "b000000001"
    assert after(first, "red") == after(first, "blue", "red") == after(second, "< prev", first, "red")
    assert len({after(), after(first), after(second), after(first, "red"), after(first, "blue")}) == 5
    assert after(first, "red", "description") != after(first, "description")
    assert after(first, "red", "< prev") == after()
