"""What the estimator can see of a state."""

from dataclasses import replace

import numpy as np
import pytest

from envs import Observation, Prompter, Turn
from t2spo_ray import make_algorithm
from t2spo_ray.config import EstimatorConfig
from t2spo_ray.method.estimator.encoder import Encoder
from t2spo_ray.method.estimator.features import State
from t2spo_ray.method.estimator.words import BAG, PHRASES, WordFeatures
from t2spo_ray.modeling.hub import fetch_encoder
from t2spo_ray.monitoring.metrics import warnings
from tests.t2spo_ray.method.test_graph import path


@pytest.fixture(scope="module")
def encoder():
    return Encoder(fetch_encoder(EstimatorConfig()).folder, cache_size=99)


@pytest.mark.parametrize("words", [280, 1500])
def test_states_that_differ_only_after_a_long_opening_have_other_embeddings(encoder, words):
    opening = " ".join(["the rules of this game say", "you must read on"] * (words // 10))
    one, other = encoder.encode([f"{opening} You hold the key.", f"{opening} A dragon eats you."])
    assert np.linalg.norm(one - other) > 0.01


def test_no_piece_of_a_text_is_cut_by_the_model(encoder):
    for text in ["unbelievably " * 700, "é漢 x1y2z3 " * 300, " " * 999, "a" * 999]:
        pieces = encoder._pieces(text)
        assert "".join(pieces) == text
        assert max(len(encoder._model.tokenizer(each)["input_ids"]) for each in pieces) <= encoder._model.max_seq_length


def test_word_counts_by_hand_and_alike_for_another_task():
    def row(thing):
        goal, deeds = f"Put a clean {thing} on the shelf.", (f"take {thing} 1", "take pen 1", f"Clean {thing} 1")
        state = State((), 3, 5, goal, f"{goal} You see a shelf.", ("look", f"move {thing} 1 to shelf 1"), deeds)
        return np.delete(WordFeatures().rows([state])[0], slice(BAG.start, PHRASES.stop)).tolist()

    assert row("mug") == row("pan") == [7, 2, 2, 2, 1, 5, 2, 0, 2, 3, 5]


def test_phrases_tell_which_word_goes_with_which():
    texts = "North is a hole. South is ice.", "South is a hole. North is ice."
    one, other = WordFeatures().rows([State((), 0, 1, "Cross the lake.", text) for text in texts])
    assert (one[BAG] == other[BAG]).all()
    assert (one[PHRASES] != other[PHRASES]).any()


def test_a_row_owes_nothing_to_the_action_that_follows():
    one, other = WordFeatures().rows([State((), 1, 1, "Go.", "A door.", (), ("walk", each)) for each in ("go", "rest")])
    assert one.tolist() == other.tolist()


def test_deeds_are_the_actions_where_none_are_listed_and_else_the_admissible_ones():
    prompter, now = Prompter("compact", 0, think=False), Observation("")
    assert prompter.state([Turn("", "guess 5"), Turn("", ""), Turn("", "guess 7")], now)["deeds"] == "guess 5, guess 7"
    assert prompter.deeds([Turn("", "fly", ["go"]), Turn("", "go", ["go"])], now) == ["go"]


def test_features_that_cannot_tell_states_apart_raise_a_warning():
    def warned(name, trajectory):
        algorithm = make_algorithm(name, ["estimator.name=knn"])
        algorithm.advantages([trajectory])
        return "estimator/indistinct" in warnings(algorithm.metrics)

    assert warned("t2spo", replace(path("abcd"), states=[["same"]] * 3))
    assert not warned("t2spo", path("abcd"))
