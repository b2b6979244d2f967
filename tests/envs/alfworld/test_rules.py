"""The quirks of upstream's engine, spelled out in one small room. Both engines must show each of them."""

import pytest

from envs.alfworld import AlfWorld

pytestmark = pytest.mark.slow

RECEPTACLES = {  # id: (type, location)
    **{f"Cabinet_bar_{letter}": ("Cabinet", "wall") for letter in "abcdefghij"},
    "Desk_bar_a": ("Desk", "corner"),
    "Shelf_bar_a": ("Shelf", "corner"),
    "Fridge_bar_a": ("Fridge", "fridge"),
    "Microwave_bar_a": ("Microwave", "microwave"),
    "Sink_bar_a_bar_SinkBasin": ("SinkBasin", "sink"),
}
OBJECTS = {  # id: (receptacles, location, properties)
    "Apple_bar_a": ("Desk_bar_a Shelf_bar_a", "corner", "pickupable cleanable heatable coolable sliceable"),
    "Apple_bar_B": ("Sink_bar_a_bar_SinkBasin", "microwave", "pickupable cleanable sliceable isCool"),
    "DeskLamp_bar_a": ("Desk_bar_a", "corner", "toggleable"),
    "Knife_bar_a": ("Sink_bar_a_bar_SinkBasin", "sink", "pickupable"),
}
TWO_APPLES_IN_A_CABINET = """(exists (?r - receptacle) (exists (?o1 - object) (and
    (objectType ?o1 AppleType) (receptacleType ?r CabinetType) (inReceptacle ?o1 ?r)
    (exists (?o2 - object) (and (not (= ?o1 ?o2))
        (objectType ?o2 AppleType) (receptacleType ?r CabinetType) (inReceptacle ?o2 ?r))))))"""
KNIFE_UNDER_THE_LAMP = """(exists (?ot - object ?r - receptacle ?a - agent ?l - location) (and
    (objectType ?ot DeskLampType) (toggleable ?ot) (isToggled ?ot)
    (receptacleAtLocation ?r ?l) (atLocation ?a ?l) (inReceptacle ?ot ?r)))
    (exists (?o - object ?a - agent) (and (objectType ?o KnifeType) (holds ?a ?o)))"""


def problem(goal):
    declared = {"agent1 - agent", "loc_bar_start - location", "Apple_bar_z - object", "ButterKnifeType - otype"}
    facts = {"(atLocation agent1 loc_bar_start)", "(openable Fridge_bar_a)", "(openable Microwave_bar_a)"}
    for name, (kind, place) in RECEPTACLES.items():
        declared |= {f"{name} - receptacle", f"{kind}Type - rtype", f"loc_bar_{place} - location"}
        facts |= {f"(receptacleType {name} {kind}Type)", f"(receptacleAtLocation {name} loc_bar_{place})"}
        facts.add(f"(canContain {kind}Type AppleType)")
    for name, (holders, place, properties) in OBJECTS.items():
        kind = name.partition("_")[0]
        declared |= {f"{name} - object", f"{kind}Type - otype"}
        facts |= {f"(objectType {name} {kind}Type)", f"(objectAtLocation {name} loc_bar_{place})"}
        facts |= {f"(inReceptacle {name} {holder})" for holder in holders.split()}
        facts |= {f"({predicate} {name})" for predicate in properties.split()}
    objects, init = "\n".join(sorted(declared)), "\n".join(sorted(facts))
    return f"(define (problem rules) (:domain alfred) (:objects {objects}) (:init {init}) (:goal (and {goal})))"


@pytest.fixture
def start(engine, document, install, tmp_path):
    """Starts the room; returns its first observation and a function that plays commands and returns the last."""
    env = AlfWorld(tmp_path, engine)

    def begin(goal=TWO_APPLES_IN_A_CABINET):
        install(document | {"pddl_problem": problem(goal)})
        return env.reset("train/task/trial"), lambda *commands: [env.step(command) for command in commands][-1]

    yield begin
    env.close()


def test_names_count_down_in_id_order_over_the_ids_in_facts(start):
    _, do = start()
    # Apple_bar_B sorts after Apple_bar_a only in lower case, and Apple_bar_z is in no fact.
    assert do("go to sinkbasin 1").text.endswith("On the sinkbasin 1, you see a apple 1, and a knife 1.")
    assert do("go to shelf 1").text == "You arrive at shelf 1. On the shelf 1, you see a apple 2."


def test_text_follows_ids_while_commands_sort_as_strings_and_the_article_is_always_a(start):
    first, do = start()
    assert "you see a cabinet 10, a cabinet 9, a cabinet 8," in first.text
    assert "a shelf 1, and a sinkbasin 1.\n\nYour task is to: " in first.text
    assert first.actions[:3] == ["go to cabinet 1", "go to cabinet 10", "go to cabinet 2"]
    assert do("go to cabinet 3").text == "You arrive at cabinet 3. On the cabinet 3, you see nothing."
    assert do("go to desk 1").text.endswith("you see a apple 2, and a desklamp 1.")


def test_receptacles_at_one_location_are_all_usable_and_none_can_be_gone_to(start):
    _, do = start()
    actions = set(do("go to shelf 1").actions)
    assert {"take apple 2 from desk 1", "examine desk 1", "use desklamp 1"} <= actions
    assert not {"go to desk 1", "go to shelf 1"} & actions
    assert do("go to desk 1").text == "Nothing happens."


def test_look_lists_only_what_was_taken_from_here_and_is_here_again(start):
    _, do = start()
    assert do("look").text == "You are in the middle of a room. Looking quickly around you, you see nothing."
    facing = "You are facing the desk 1, and shelf 1. Next to it, you see "
    assert do("go to desk 1", "take apple 2 from desk 1", "look").text == facing + "nothing."
    assert do("move apple 2 to shelf 1", "look").text == facing + "a apple 2."
    assert do("take apple 2 from shelf 1", "move apple 2 to desk 1", "look").text == facing + "a apple 2."
    do("take apple 2 from desk 1", "go to cabinet 1", "move apple 2 to cabinet 1", "take apple 2 from cabinet 1")
    do("move apple 2 to cabinet 2", "take apple 2 from cabinet 2", "move apple 2 to cabinet 3")
    assert do("look").text.endswith("Next to it, you see a apple 2, and a apple 2.")


def test_an_object_can_be_in_two_receptacles_and_is_sliced_where_its_location_says(start):
    _, do = start()
    assert "slice apple 1 with knife 1" not in do("go to sinkbasin 1", "take knife 1 from sinkbasin 1").actions
    assert do("go to microwave 1", "slice apple 1 with knife 1").text == "You sliced the apple 1 with the knife 1."
    _, do = start()
    do("go to desk 1", "take apple 2 from desk 1")
    assert do("examine desk 1").text == "On the desk 1, you see a desklamp 1."
    assert do("examine shelf 1").text == "On the shelf 1, you see a apple 2."


def test_only_the_held_object_can_be_examined_and_cool_reads_cold_alone(start):
    _, do = start()
    assert do("go to sinkbasin 1", "examine apple 1").text == "Nothing happens."
    assert do("take apple 1 from sinkbasin 1", "examine apple 1").text == "This is a cold apple 1."
    assert do("clean apple 1 with sinkbasin 1", "examine apple 1").text == "This is a cool and clean apple 1."


def test_commands_are_stripped_then_matched_exactly(start):
    first, do = start()
    text = do(" \thelp\n").text
    assert text.startswith("Available commands:\n  look:")
    assert text.endswith("using a sharp object\n")
    for command in ("", "Help", "go to  desk 1", "look\nlook", "look\x00", "r\u00e9sum\u00e9 \U0001f34e", "\ud800"):
        after = do(command)
        assert (after.text, after.actions, after.done) == ("Nothing happens.", first.actions, False)


def test_closed_appliances_work_and_undo_each_other_and_use_always_turns_on(start):
    _, do = start()
    assert [do("go to desk 1", "use desklamp 1").text for _ in range(2)] == ["You turn on the desklamp 1."] * 2
    assert do("take apple 2 from desk 1", "go to fridge 1").text.endswith("The fridge 1 is closed.")
    assert do("cool apple 2 with fridge 1").text == "You cool the apple 2 using the fridge 1."
    assert do("go to microwave 1", "heat apple 2 with microwave 1", "examine apple 2").text == "This is a hot apple 2."
    assert do("go to fridge 1", "cool apple 2 with fridge 1", "examine apple 2").text == "This is a cold apple 2."


def test_two_objects_must_share_one_receptacle(start):
    _, do = start()
    do("go to desk 1", "take apple 2 from desk 1", "go to cabinet 1", "move apple 2 to cabinet 1")
    apart = do("go to sinkbasin 1", "take apple 1 from sinkbasin 1", "go to cabinet 2", "move apple 1 to cabinet 2")
    assert (apart.text, apart.reward, apart.done) == ("You move the apple 1 to the cabinet 2.", 0.0, False)
    together = do("take apple 1 from cabinet 2", "move apple 1 to cabinet 1")
    assert (together.reward, together.done, together.success) == (1.0, True, True)


def test_looking_needs_the_lamp_used_and_the_agent_there_with_the_object(start):
    _, do = start(KNIFE_UNDER_THE_LAMP)
    assert not do("go to desk 1", "use desklamp 1").done
    assert not do("go to sinkbasin 1", "take knife 1 from sinkbasin 1").done
    assert do("go to shelf 1").success
    _, do = start(KNIFE_UNDER_THE_LAMP)
    assert not do("go to sinkbasin 1", "take knife 1 from sinkbasin 1", "go to desk 1").done
    assert do("use desklamp 1").success
