from hypothesis import given
from hypothesis import strategies as st

from t2spo_ray.runs.schedule import evaluation_round, task_stream, training_round
from tests.helpers import small

TASKS = [f"task {index:02d}" for index in range(11)]


@given(st.integers(0, 99), st.integers(0, 40), st.integers(1, 30))
def test_the_stream_can_be_read_from_anywhere_and_each_pass_has_every_task(seed, start, count):
    stream = task_stream(TASKS, seed, 0, 77)
    assert task_stream(TASKS, seed, start, count) == stream[start : start + count]
    assert all(sorted(stream[index : index + 11]) == TASKS for index in range(0, 77, 11))


def test_no_two_episodes_share_a_seed_even_on_one_task():
    """verl#3126"""
    runs = [small(f"run.seed={seed}") for seed in (0, 1)]
    seeds = [item.seed for config in runs for round in (1, 2) for item in training_round(["only"], round, config)]
    assert len(set(seeds)) == len(seeds) == 2 * 2 * 3 * 4


@given(st.permutations(TASKS))
def test_evaluation_plays_every_task_once_by_sorted_id(shuffled):
    """SEED#5"""
    assignments = evaluation_round(shuffled, 5, small())
    assert [item.task for item in assignments] == TASKS
    assert assignments == evaluation_round(TASKS, 5, small("rollout.workers=3"))
    assert all(item.held_out and item.temperature == 0.4 for item in assignments)
