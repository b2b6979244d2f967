import pytest

from t2spo_ray.config.loading import load_config
from t2spo_ray.errors import ConfigError
from t2spo_ray.method.outcome import episode_returns
from tests.chats import play, play_config

JUDGED = """
import asyncio
from envs import Observation, Outcome

CALLS = []

class Essay:
    def tasks(self, split): return [split]
    def reset(self, task): return Observation("Write.")
    def step(self, action):
        assert action != "crash"
        return Observation("", reward=5, done=True, success=True)
    JUDGE
"""
PLAIN = ["env.reply=text", "rollout.concurrency=1"]


def judged(folder, judge):
    (folder / "essay.py").write_text(f"{JUDGED.replace('JUDGE', judge)}# {folder}")
    return folder / "essay.py"


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_a_judge_sees_the_whole_group_and_its_scores_are_what_is_learned(tmp_path, kind):
    rank = "[sum(len(o.steps[0].text) < len(e.steps[0].text) for o in episodes) for e in episodes]"
    file = judged(tmp_path, f"{kind} score(self, episodes): return {rank}")
    episodes, _ = play(file, ["aa", "a", "aaa"], *PLAIN, count=3)
    assert episode_returns(episodes, load_config("agent").algorithm).tolist() == [1, 0, 2]
    assert [(each.steps[0].reward, each.success) for each in episodes] == [(1, True), (0, True), (2, True)]


def test_a_judge_gets_the_row_and_no_episode_that_ended_in_an_error(tmp_path):
    judge = "def score(self, episodes): return [Outcome(e.row['worth'], False, {'n': len(episodes)}) for e in episodes]"
    (tmp_path / "rows.jsonl").write_text('{"worth": 3}\n{"worth": 4}')
    config = load_config(
        "agent", [f"env.name={judged(tmp_path, judge)}", f"env.tasks.train={tmp_path}/rows.jsonl", *PLAIN]
    )
    episodes, _ = play_config(config, ["a", "crash", "a", "a"], ["train:1"] * 3 + ["train:2"])
    assert [(each.score, each.info, bool(each.error)) for each in episodes] == [
        (3, {"n": 2}, False),
        (0, {}, True),
        (3, {"n": 2}, False),
        (4, {"n": 1}, False),
    ]


@pytest.mark.parametrize(("retries", "fault"), [(1, "the judge failed 2 times"), (2, "")])
def test_a_judges_fault_is_retried_without_playing_again_and_blames_no_reply_if_it_passes(tmp_path, retries, fault):
    judge = "def score(self, episodes): CALLS.append(0); assert len(CALLS) > 2; return [7] * len(episodes)"
    episodes, engine = play(
        judged(tmp_path, judge), ["a"], *PLAIN, f"rollout.retries={retries}", count=2, set_aside=True
    )
    assert len(engine.requests) == 2
    assert [(each.fault[:24], each.score, each.error) for each in episodes] == [(fault, 0 if fault else 7, "")] * 2


def test_a_judge_that_gives_too_few_scores_stops_the_run(tmp_path):
    with pytest.raises(ConfigError, match="must give a list of 2 rewards"):
        play(judged(tmp_path, "def score(self, episodes): return [1]"), ["a"], *PLAIN, count=2)
