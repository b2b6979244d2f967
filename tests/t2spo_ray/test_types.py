import pickle
from dataclasses import replace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from t2spo_ray.runs.episode_file import encode_steps, read_episodes, step_table
from tests.helpers import episode


def with_prompts(prompts, look_back=1):
    made = episode(len(prompts))
    steps = []
    for step, prompt in zip(made.steps, prompts, strict=True):
        steps.append(replace(step, prompt=np.array(prompt, np.int32)).after(steps[-look_back:]))
    return replace(made, steps=steps)


@given(st.lists(st.lists(st.integers(0, 1), max_size=6), min_size=1, max_size=12), st.integers(1, 4), st.integers(0, 2))
def test_shared_prompts_come_back_whole_from_memory_a_pickle_and_a_file(prompts, look_back, dropped):
    made = with_prompts(prompts, look_back)
    start = min(dropped, len(prompts) - 1)
    made = replace(made, steps=made.steps[start:])
    for found in (made, pickle.loads(pickle.dumps(made)), read_episodes(encode_steps(step_table([made])))[0][0]):
        assert [step.prompt.tolist() for step in found.steps] == prompts[start:]
        assert all(step.prompt.dtype == np.int32 for step in found.steps)


def test_ten_times_the_turns_take_about_ten_times_the_bytes_even_if_no_prompt_is_a_prefix_of_the_next():
    def sizes(turns):
        said = np.random.default_rng(0).integers(9, 50_000, 200 * turns).tolist()
        made = with_prompts([[*said[: 200 * turn], 1, 2] for turn in range(1, turns + 1)])
        stored = encode_steps(step_table([made]))
        return np.array([len(pickle.dumps(made)), len(stored), len(pickle.dumps(read_episodes(stored)[0]))])

    assert (sizes(400) < 11 * sizes(40)).all()
