"""A reward is learned from as it was given, and only the task says what a success is."""

import json

import pytest

from envs import GymText
from t2spo_ray.config import AlgorithmConfig
from t2spo_ray.errors import ConfigError
from t2spo_ray.method.outcome import outcome_advantage
from t2spo_ray.monitoring.metrics import outcome_metrics
from t2spo_ray.monitoring.report.data import describe
from t2spo_ray.runs.folder import RunFolder
from tests.chats import call
from tests.commands import command, metrics
from tests.own_code import game, group, reward, train


def returning(folder, value):
    imports = "import decimal, numpy as np, torch\nfrom envs import Outcome\n"
    return reward(folder, f"{imports}def reward(row, reply): return {value}")


@pytest.mark.parametrize(
    ("value", "score", "success"),
    [
        ("0.96", 0.96, None),
        ("1", 1, None),
        ("True", 1, 1),
        ("np.False_", 0, 0),
        ("torch.tensor(0.5, requires_grad=True)", 0.5, None),
        ("torch.tensor([[True]])", 1, 1),
        ("np.array([-2.5])", -2.5, None),
        ("decimal.Decimal('0.25')", 0.25, None),
        ("Outcome(0.96, True)", 0.96, 1),
        ("Outcome(7, info={'a': torch.tensor(1.0)})", 7, None),
    ],
)
def test_a_reward_states_success_only_by_a_bool_or_an_outcome(tmp_path, value, score, success):
    found = outcome_metrics("train", group(returning(tmp_path, value), ["a"]))
    assert (found["train/score"], found.get("train/success")) == (score, success)


@pytest.mark.parametrize("value", ["None", "'1'", "[1.0]", "(1, True)", "{'score': 1}", "torch.ones(2)"])
def test_a_reward_of_another_type_is_refused_with_the_line_to_write(tmp_path, value):
    with pytest.raises(ConfigError, match=r"\(row, reply\).*return float\(score\).*envs\.Outcome"):
        group(returning(tmp_path, value), ["a"])


@pytest.mark.parametrize("success", ["0.3", "{'acc': 1}", "'no'"])
def test_a_success_that_is_no_truth_value_is_refused(tmp_path, success):
    with pytest.raises(ConfigError, match="not True, False or None"):
        group(returning(tmp_path, f"Outcome(1, {success})"), ["a"])


@pytest.mark.parametrize(
    "source",
    [
        "def reward(completion, answer): return float(completion == answer)",
        "def reward(a, b): return float(b in a)",
        "def reward(reply, row): return float(reply == 'red')",
        "def reward(completions, answer, **more): return [completions[0]['content'] == answer]",
        "def reward(prompts, completions, **more): return [1.0 for _ in completions]",
        "def reward(data_source, solution_str, ground_truth=None): return float(solution_str == ground_truth)",
        "reward = 3",
    ],
)
def test_another_trainers_signature_is_refused(tmp_path, source):
    with pytest.raises(ConfigError, match=r"no function reward\(row, reply\)"):
        group(reward(tmp_path, source), ["red"])


@pytest.mark.parametrize(
    "source",
    [
        "def reward(q, a): return a == q['answer']",
        "async def reward(q, a): return any(a == q.get(key) for key in ['answer'])",
        "def reward(prompt, completion): return completion == 'red'",
        "def reward(example, text): return dict(example)['answer'] == text",
        "import functools\nreward = functools.partial(lambda q, a, same: same(q['answer'], a), same=str.__eq__)",
        "class Grader:\n  def __call__(self, q, a): return q['answer'] == a\nreward = Grader()",
    ],
)
def test_a_function_of_a_row_and_a_reply_may_name_them_as_it_likes(tmp_path, source):
    assert [each.score for each in group(reward(tmp_path, source), ["red", "blue"])] == [1, 0]


def test_a_threshold_states_success_up_to_rounding(tmp_path):
    settings = game(tmp_path, "return Observation('', reward=float(action), done=len(self.past) == 3)")
    episodes = group(settings, ["0.7", "0.69", "oops"], "env.success_threshold=2.1")
    assert sum([0.7] * 3) < 2.1
    assert [(each.success, each.states_success) for each in episodes] == [(True, True), (False, True), (False, True)]


@pytest.mark.parametrize("win", ["done=True, success=True", "[], 0.0, True, True"])
def test_an_environment_that_mentions_only_its_wins_trains_on_them(tmp_path, win):
    settings = game(tmp_path, f"return Observation('', {win}) if action == 'a' else Observation('', done=True)")
    episodes = group(settings, ["a", "b"])
    assert [each.steps[0].reward for each in episodes] == [1, 0]
    assert outcome_metrics("train", episodes)["train/success"] == 0.5


def test_a_success_gets_no_bonus(tmp_path):
    settings = game(tmp_path, "return Observation('', reward=float(action), done=True, success=True)")
    assert [each.score for each in group(settings, ["0", "0.9"])] == [0, 0.9]


def test_a_run_whose_wins_pay_nothing_beside_its_costs_says_so(policy, tmp_path):
    step = "done = len(self.past) == 2\nreturn Observation('', [], done - 1, done, done and self.task == 'train0')"
    assert "successes earn no more than failures" in train(policy, tmp_path, *game(tmp_path, step))


@pytest.mark.parametrize(("info", "success"), [({}, None), ({"success": 0}, False), ({"is_success": True}, True)])
def test_a_gymnasium_game_succeeds_only_by_its_info(info, success):
    class Consoling:
        def step(self, action):
            return "Over.", 0.05, True, False, info

    assert GymText(Consoling()).step("wait").success is success


def test_a_call_that_was_not_run_pays_what_one_that_was_pays(tmp_path):
    members = """
    def search(self, query: str): return Observation("Nothing.", reward=-0.25)
    def tools(self): return [self.search]
    """
    good, unfit, unknown = call("search", '{"query": "a"}'), call("search", '{"q": "a"}'), call("find", "{}")
    settings = game(tmp_path, "return Observation('', reward=-9, done=True)", members)
    episodes = group(
        settings, [good, unfit, unknown, call("search", "["), good + unfit, "end"], "env.reply=tools", "env.max_steps=2"
    )
    assert [each.score for each in episodes] == [-0.5, -0.5, -0.5, -0.5, -1, -9]
    good, *others = outcome_advantage(episodes, AlgorithmConfig())[::2]
    assert good > max(others)


@pytest.mark.parametrize("check", ["", "assert len(episodes) > 1; "], ids=["each alone", "by comparison"])
def test_a_reply_that_makes_the_judge_raise_fails_and_the_others_are_judged_together(tmp_path, check):
    judge = f"def score(self, episodes): {check}return [int(e.steps[0].text) - len(episodes) for e in episodes]"
    episodes = group(game(tmp_path, "return Observation('', reward=5, done=True)", judge), ["1", "many", "0", "9"])
    assert [each.score for each in episodes] == [-2, -3, -3, 6]
    assert ["ValueError" in each.error for each in episodes] == [False, True, False, False]


def test_a_judge_that_cannot_be_reached_blames_no_reply(tmp_path):
    judge = "def score(self, episodes): raise ConnectionResetError"
    episodes = group(game(tmp_path, "return Observation('', done=True)", judge), ["1", "2"])
    assert [(bool(each.fault), each.error) for each in episodes] == [(True, "")] * 2


GRADED = "return Observation('', reward=int(self.task[-1]) - 5, done=True)"


def test_a_run_with_no_success_leads_with_its_score(policy, tmp_path):
    run = tmp_path / "run"
    output = train(policy, tmp_path, *game(tmp_path, GRADED), "eval.every=1", "eval.samples=2")
    assert "      1   -3.500  " in output and "held-out: score -3.500\n" in output
    assert not [key for line in metrics(run) for key in line if "success" in key or "pass_at" in key]
    table = command("compare", run, "--plot", tmp_path / "plot.svg")
    assert "final score" in table and "-3.5" in table and "success" not in table.replace(str(tmp_path), "")
    scores = json.loads(command("eval", run, "--json", f"run.dir={tmp_path}/a"))["all"]
    assert (scores["success"], scores["score"]["value"]) == (None, -3.5)
    assert "-3.500" in command("eval", run, f"run.dir={tmp_path}/b")
    shown = describe(RunFolder(run), 10**6)["rounds"][0]["groups"][0]
    assert not shown["hasSuccess"] and {each["ending"] for each in shown["episodes"]} == {"done"}


@pytest.mark.parametrize(
    "setting", ["algorithm.name=t2spo", "algorithm.feedback=success", "rollout.task_choice=unsolved"]
)
def test_what_needs_success_is_refused_without_it_and_names_the_key(policy, tmp_path, setting):
    settings = [*game(tmp_path, GRADED), setting, *["estimator.features=words"] * ("t2spo" in setting)]
    with pytest.raises(ConfigError, match=rf"{setting} needs successes.*env\.success_threshold"):
        train(policy, tmp_path, *settings)
    train(policy, tmp_path, *settings, "run.resume=true", "env.success_threshold=-2")
    assert metrics(tmp_path / "run")[-1]["train/success"] == 0.25


def test_what_an_environment_has_said_holds_in_later_rounds_and_after_a_resume(policy, tmp_path):
    step = f"""
    import os
    if os.path.exists("{tmp_path}/run/checkpoints"):
        return Observation("", done=True)
    return Observation("", done=True, success=True)
    """
    settings = game(tmp_path, step)
    train(policy, tmp_path, *settings)
    train(policy, tmp_path, *settings, "run.resume=true", "run.rounds=2")
    assert [(line["train/success"], line["train/score"]) for line in metrics(tmp_path / "run")[1:]] == [(1, 1), (0, 0)]
