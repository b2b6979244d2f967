"""Listing and reading data folders, sound and damaged."""

import json
import random

import pytest

from envs.alfworld import AlfWorld
from t2spo_ray.errors import ConfigError, DataError

TASK = "train/task/trial"


def test_splits_list_the_games_that_upstream_loads(data):
    sizes = {"train": 54, "valid_seen": 140, "valid_unseen": 134, "valid_train": 170}
    for folder in (data, str(data / "json_2.1.1")):
        assert {split: len(AlfWorld(folder).tasks(split)) for split in sizes} == sizes
    assert len(AlfWorld(data / "legacy").tasks("valid_unseen")) == 12


def test_unsolvable_movable_and_sliced_games_are_skipped(document, install, tmp_path):
    install(document)
    install(document | {"solvable": False}, "train/unsolvable/trial")
    install({key: value for key, value in document.items() if key != "solvable"}, "train/unmarked/trial")
    install(document, "train/pick_and_place_with_movable_recep-Pen/trial")
    install(document, "train/pick_and_place_simple-AppleSliced/trial")
    (tmp_path / "train/empty/trial").mkdir(parents=True)
    assert list(AlfWorld(tmp_path).tasks("train")) == [TASK]


@pytest.mark.parametrize("seed", range(2))
def test_ids_are_sorted_whatever_the_directory_order(document, install, tmp_path, seed):
    """SEED#5: the evaluated games varied with file order."""
    tasks = [f"train/{task}/trial_{n}" for task in ("a", "a-1", "B", "a-10", "a-2") for n in range(2)]
    for task in random.Random(seed).sample(tasks, len(tasks)):
        install(document, task)
    assert list(AlfWorld(tmp_path).tasks("train")) == sorted(tasks)


@pytest.mark.slow
def test_a_byte_order_mark_and_crlf_change_nothing(engine, document, install, tmp_path):
    install(document, "train/plain/trial")
    document["pddl_problem"] = document["pddl_problem"].replace("\n", "\r\n")
    install(json.dumps(document, indent=1).replace("\n", "\r\n").encode("utf-8-sig"))
    assert AlfWorld(tmp_path, engine).reset(TASK) == AlfWorld(tmp_path).reset("train/plain/trial")


@pytest.mark.parametrize(("name", "cause"), [("absent", "does not exist"), ("file", "not a folder"), ("", "holds no")])
def test_a_wrong_data_folder_is_named(tmp_path, name, cause):
    (tmp_path / "file").touch()
    with pytest.raises(DataError, match=f"{cause}.*env.data") as raised:
        AlfWorld(tmp_path / name).tasks("train")
    assert str(tmp_path / name) in str(raised.value)


def test_an_unknown_split_names_those_that_exist(data):
    with pytest.raises(DataError, match=r"'test'.*train, valid_seen, valid_train, valid_unseen"):
        AlfWorld(data).tasks("test")
    with pytest.raises(DataError, match=r"'test'.*train, valid_seen, valid_unseen"):
        AlfWorld("generated").tasks("test")


@pytest.mark.parametrize(
    "task", ["", "train", "train/a/b", "train/a\x00/b", "train/" + "a" * 300 + "/b", "train/a-999999/trial_0"]
)
def test_an_unknown_task_is_named(data, task):
    for source in (data, "generated"):
        with pytest.raises(DataError, match=r"Unknown ALFWorld task.*tasks\(split\)"):
            AlfWorld(source).reset(task)


@pytest.mark.parametrize(
    "damage",
    [
        lambda game: b"",
        lambda game: b"\xff\xfe\x00binary",
        lambda game: json.dumps(game).encode()[:5000],
        lambda game: [game],
        lambda game: game | {"grammar": None},
        lambda game: game | {"pddl_problem": game["pddl_problem"][:-400]},
        lambda game: game | {"pddl_problem": ""},
    ],
    ids=["empty", "binary", "cut", "list", "no grammar", "cut problem", "empty problem"],
)
def test_check_names_a_damaged_file(engine, document, install, tmp_path, damage):
    install(document, "train/sound/trial")
    path = install(damage(document))
    with pytest.raises(DataError, match=r"is damaged: .*Download it again") as raised:
        AlfWorld(tmp_path, engine).check("train")
    assert str(path) in str(raised.value)


@pytest.mark.parametrize(
    ("key", "old", "new", "cause"),
    [
        ("grammar", "You pick up", "You grab", "grammar"),
        ("pddl_domain", "(heatable ?o)", "(coolable ?o)", "domain"),
        ("pddl_problem", "(isToggled ?ot)", "(isOn ?ot)", "goal"),
        ("pddl_problem", "(:init", "(:init (holdsAny agent1)", "holdsany"),
    ],
)
def test_the_native_engine_refuses_what_it_does_not_know(document, install, tmp_path, key, old, new, cause):
    path = install(document | {key: document[key].replace(old, new)})
    with pytest.raises(DataError, match=f"{cause}.*env.engine=textworld") as raised:
        AlfWorld(tmp_path).check("train")
    assert str(path) in str(raised.value)


@pytest.mark.slow
def test_the_real_package_plays_a_reworded_game(package, document, install, tmp_path):
    install(document | {"grammar": document["grammar"].replace("You are not carrying anything", "Empty hands")})
    env = AlfWorld(tmp_path, "textworld")
    env.check("train")
    env.reset(TASK)
    assert env.step("inventory").text == "Empty hands."


def test_a_replaced_file_is_read_again(document, install, tmp_path):
    env = AlfWorld(tmp_path)
    install(document)
    env.reset(TASK)
    install(b"{")
    with pytest.raises(DataError, match="damaged"):
        env.reset(TASK)


@pytest.mark.parametrize(
    ("arguments", "key"), [({"engine": "fast"}, "env.engine"), ({"processes": 0}, "env.processes")]
)
def test_bad_settings_name_their_key(arguments, key):
    with pytest.raises(ConfigError, match=key):
        AlfWorld("generated", **arguments)
