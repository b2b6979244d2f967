"""The metrics of a batch, against values that are worked out by hand."""

from dataclasses import replace

import numpy as np
import pytest

from actors.rollout.rewards import Feedback
from t2spo_ray.monitoring.metrics import credit_metrics, outcome_metrics, throughput
from t2spo_ray.types import Estimates
from tests.helpers import episode

MIX = {"quiz": None, "cost": None}


def made(task, group, member, rewards, ending="failure", **fields):
    played = episode(len(rewards), ending, group=group, member=member).with_rewards(rewards)
    assignment = replace(played.assignment, task=task)
    kind = task.partition(":")[0]
    return replace(played, assignment=assignment, **{"task_type": kind, "states_success": kind == "quiz"} | fields)


@pytest.fixture
def batch():
    """A quiz that pays 0 or 1, beside a task that has only costs, in the hundreds."""
    won = made("quiz:a", 0, 0, [0, 1], "success", info={"hints": 3})
    won.steps[0] = won.steps[0].changed(reply_cut=True, admissible=False, observation="Another start.")
    episodes = [
        won,
        made("quiz:a", 0, 1, [0]).with_error("Traceback"),
        made("quiz:b", 1, 0, [], "truncated", fault="down", states_success=False),
        made("quiz:b", 1, 1, [0, 0, 0], "truncated", overflowed=True, info={"hints": 0}),
        made("cost:c", 2, 0, [-100]),
        made("cost:c", 2, 1, [0]).with_error("Traceback"),
        made("cost:d", 3, 0, [-300, -200]),
        made("cost:e", 4, 0, [0]).with_error("Traceback"),
        made("cost:f", 5, 0, [], "truncated", fault="down"),
    ]
    return Feedback().completed(episodes, MIX)


OF_PLAYED = {
    "set_aside": 2,
    "errors": 3,
    "episode_steps": 11 / 7,
    "prompt_tokens": 3,
    "reply_tokens": 2,
    "reply_cut": 1 / 11,
    "malformed": 3 / 11,
    "inadmissible": 1 / 11,
    "overflowed": 1 / 7,
    "uneven_starts": 1 / 5,
    "tied_groups": 4 / 5,
    "info_hints": 1.5,
}


def test_a_crash_scores_as_the_worst_of_its_group_or_else_of_its_own_environment(batch):
    assert [each.score for each in batch] == [1, 0, 0, 0, -100, -100, -500, -500, -500]
    assert all(each.score == sum(step.reward for step in each.steps) for each in batch if each.steps)


def test_training_leaves_out_what_was_set_aside(batch):
    own = {"episodes": 7, "score": -1199 / 7, "score_quiz": 1 / 3, "success_quiz": 1 / 3, "score_cost": -300}
    assert outcome_metrics("train", batch) == pytest.approx({f"train/{k}": v for k, v in (OF_PLAYED | own).items()})


def test_an_evaluation_counts_it_as_a_failure(batch):
    own = {"episodes": 9, "score": -1699 / 9, "score_quiz": 1 / 4, "success_quiz": 1 / 4, "score_cost": -340}
    assert outcome_metrics("eval", batch) == pytest.approx({f"eval/{k}": v for k, v in (OF_PLAYED | own).items()})
    quiz = outcome_metrics("eval", batch[:4])
    assert (quiz["eval/success"], quiz["eval/pass_at_k"]) == (1 / 4, 1 / 2)


def test_a_batch_of_nothing_but_crashes_scores_as_the_last_one_that_had_a_score():
    feedback = Feedback()
    feedback.completed([made("cost:a", 0, 0, [-7]), made("cost:a", 0, 1, [-2])], MIX)
    assert feedback.completed([made("cost:b", 0, 0, [0]).with_error("Traceback")], MIX)[0].score == -7


def test_a_dot_in_a_task_type_is_no_environment():
    found = outcome_metrics("train", [made("quiz", 0, 0, [1], task_type="v1.2")])
    assert [key for key in found if "score_" in key] == ["train/score_v1.2"]


def test_credit_and_throughput():
    credit, notes = np.array([0.5, -1.5, 0, 0]), np.array(["", "clipped", "tied", "gated"])
    found = credit_metrics(Estimates(np.zeros(4), credit != 0, credit, notes))
    shares = {"mean_abs": 0.5, "share": 0.5, "clipped": 0.25, "tied": 0.25, "gated": 0.25}
    assert {key: value for key, value in found.items() if value} == {f"credit/{k}": v for k, v in shares.items()}

    counts = {"train/episodes": 4, "train/episode_steps": 2.5, "train/reply_tokens": 4, "train/prompt_tokens": 20}
    times = {"time/rollout": 2, "time/read": 1, "time/credit": 3, "time/update": 3, "time/broadcast": 1}
    assert [*throughput(counts | times, overlapped=False).values()] == [40 / 2, 240 / 4]
    assert [*throughput(counts | times, overlapped=True).values()] == [40 / 10, 240 / 10]
