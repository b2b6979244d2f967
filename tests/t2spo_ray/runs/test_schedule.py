import json
from collections import Counter
from dataclasses import asdict

from hypothesis import given
from hypothesis import strategies as st

from t2spo_ray.runs.schedule import Lookahead, Sampler, SamplerState, evaluation_round, task_stream
from tests.helpers import small

TASKS = [f"task {index:02d}" for index in range(11)]


@given(st.integers(0, 99), st.integers(0, 40), st.integers(1, 30))
def test_the_stream_can_be_read_from_anywhere_and_each_pass_has_every_task(seed, start, count):
    stream = task_stream(TASKS, seed, 0, 77)
    assert task_stream(TASKS, seed, start, count) == stream[start : start + count]
    assert all(sorted(stream[index : index + 11]) == TASKS for index in range(0, 77, 11))


@given(st.integers(1, 12), st.integers(0, 8))
def test_the_lead_settles_at_what_hides_the_rollout_or_at_its_bound(rollout_time, staleness):
    """The learner takes one unit of time for a round, and the workers have room for any number of rounds."""
    lead, now, ends, leads = Lookahead(staleness), 0, [], []
    for _ in range(60):
        leads.append(lead.next([end <= now for end in ends]))
        assert leads[-1] + 1 >= len(ends)
        ends += [now + rollout_time] * (leads[-1] + 1 - len(ends))
        now = max(now, ends.pop(0)) + 1
    assert max(leads) <= staleness
    assert {*leads[-10:]} == {min(rollout_time, staleness)}


def test_the_lead_shrinks_only_when_the_workers_have_nothing_left_to_play():
    assert Lookahead(8).next([True, True, False]) == 3
    assert Lookahead(8).next([True, True, True]) == 2


def test_no_two_episodes_share_a_seed_even_on_one_task():
    """verl#3126"""
    runs = [small(f"run.seed={seed}") for seed in (0, 1)]
    seeds = [
        item.seed for config in runs for round in (1, 2) for item in Sampler({"": ["only"]}, config).assignments(round)
    ]
    assert len(set(seeds)) == len(seeds) == 2 * 2 * 3 * 4


@given(st.permutations(TASKS))
def test_evaluation_plays_every_task_once_by_sorted_id(shuffled):
    """SEED#5"""
    assignments = evaluation_round(shuffled, 5, small())
    assert [item.task for item in assignments] == TASKS
    assert assignments == evaluation_round(TASKS, 5, small("rollout.workers=3"))
    assert all(item.held_out and item.temperature == 0.4 for item in assignments)


def tasks_of(sampler, round):
    return [item.task for item in sampler.assignments(round) if item.member == 0]


@given(st.lists(st.integers(1, 9), min_size=2, max_size=4), st.integers(1, 20))
def test_a_mix_keeps_to_its_weights_at_every_round(weights, rounds):
    config = small(*(f"env.mix.e{at}={{name: recall, weight: {weight}}}" for at, weight in enumerate(weights)))
    sampler = Sampler({f"e{at}": [f"e{at}"] for at in range(len(weights))}, config)
    drawn = Counter(task for round in range(1, rounds + 1) for task in tasks_of(sampler, round))
    assert all(abs(drawn[f"e{at}"] - 3 * rounds * weight / sum(weights)) < 1.5 for at, weight in enumerate(weights))


def drawn(config, rounds, ahead=0, resume_after=None):
    """The tasks of each round, where the first five are always solved."""
    sampler = Sampler({"": TASKS}, config)
    found = []
    for round in range(1, rounds + 1):
        found.append(tasks_of(sampler, round))
        sampler.assignments(round + ahead)
        sampler.observe([group for group, task in enumerate(found[-1]) if task in TASKS[:5]])
        if round == resume_after:
            stored = json.loads(json.dumps(asdict(sampler.state)))
            sampler = Sampler({"": TASKS}, config, round, SamplerState(**stored))
    return found


def test_a_task_that_is_always_solved_gets_fewer_episodes_only_if_asked_and_never_none():
    evenly = Counter(task for tasks in drawn(small(), 330) for task in tasks)
    assert {*evenly.values()} == {90}
    chosen = Counter(task for tasks in drawn(small("rollout.task_choice=unsolved"), 330) for task in tasks)
    assert all(8 < chosen[task] < 35 for task in TASKS[:5])
    assert all(chosen[task] > 140 for task in TASKS[5:])


@given(st.integers(0, 4), st.integers(1, 19))
def test_a_resume_loses_no_task_and_doubles_none_also_with_rounds_in_flight(ahead, round):
    config = small("rollout.task_choice=unsolved")
    assert drawn(config, 20, ahead, resume_after=round) == drawn(config, 20, ahead)


def test_a_checkpoint_without_a_samplers_state_goes_on_in_the_stream():
    assert tasks_of(Sampler({"": TASKS}, small(), 7), 8) == drawn(small(), 8)[-1]
