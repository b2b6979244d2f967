"""A held-out task is not trained on under any id, and a resume notices an edit to what a task reads."""

import pytest

import envs
from actors.rollout.demonstrations import demonstrations
from actors.rollout.splits import Splits
from t2spo_ray.config.loading import load_config
from t2spo_ray.errors import ConfigError
from t2spo_ray.runs.episode_file import read_episodes
from tests.commands import metrics
from tests.own_code import game, reward, rows, train
from tests.shops import sample


def splits(*overrides):
    config = load_config("agent", [*overrides, "eval.every=1"])
    return Splits.of(envs.load(config.env), config)


def files(folder, train, test):
    made = {"train": [{"id": at, "prompt": each} for at, each in enumerate(train)]}
    made["test"] = [{"id": 100 + at, "prompt": each} for at, each in enumerate(test)]
    return {split: str(rows(folder / f"{split}.jsonl", *each)) for split, each in made.items()}


def test_a_row_with_a_held_out_prompt_is_only_held_out_whatever_its_form(tmp_path):
    tasks = files(
        tmp_path,
        ["One?", " Two  or three?\n", [{"role": "user", "content": "Four?"}], "Five?"],
        ["Two or three?", "Four?"],
    )
    function = reward(tmp_path, "def reward(row, reply): return 0")[0]
    assert splits(function, f"env.tasks={tasks}").train == ["train:1", "train:4"]
    member = {"reward": function.partition("=")[2], "tasks": tasks}
    assert splits(f"env.mix={ {'a': member} }").train == ["a:train:1", "a:train:4"]
    assert splits(*game(tmp_path, "pass"), f"env.tasks={tasks}").train == ["train:1", "train:4"]


def test_rows_of_a_class_that_share_one_instruction_are_different_tasks(tmp_path):
    tasks = files(tmp_path, ["Fix the bug."] * 3, ["Fix the bug."] * 2)
    assert len(splits(*game(tmp_path, "pass"), f"env.tasks={tasks}").train) == 3


def test_the_warm_start_leaves_out_conversations_on_held_out_prompts(tmp_path):
    def talk(*texts):
        roles = ["system", "user", "assistant", "user", "assistant"]
        return {"messages": [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]}

    data = rows(
        tmp_path / "talks.jsonl", talk("Be brief.", "Two?", "2", "Sure?", "Yes."), talk("Be brief.", "One?", "1")
    )
    settings = [
        reward(tmp_path, "def reward(row, reply): return 0")[0],
        f"env.tasks={files(tmp_path, ['One?'], ['Two?'])}",
    ]
    config = load_config("agent", [*settings, f"warmstart.data={data}"])
    assert [each.reply["content"] for each in demonstrations(envs.load(config.env), config)] == ["1"]


def test_webshop_trains_on_no_goal_that_has_a_held_out_ones_text():
    found = splits("env.name=webshop", f"env.data={sample()}")
    shop = envs.make("webshop", data=sample())
    held_out = {shop.goal(task).instruction for split in ("test", "valid") for task in shop.tasks(split)}
    assert found.train == [task for task in shop.tasks("train") if shop.goal(task).instruction not in held_out]
    assert len(found.listed) - len(found.train) >= 7


@pytest.mark.parametrize(
    ("first", "trained"),
    [
        ("f'Name colour {int(task[-1]) + 2 * (task < \"tr\")}.'", ["train0", "train1"]),
        ("f'Room {int(task[-1]) % 2}.'", ["train0", "train1", "train2", "train3"]),
    ],
    ids=["a prompt for each task", "a game with few openings"],
)
def test_a_class_that_lists_a_held_out_prompt_under_another_id_is_not_trained_on_it(policy, tmp_path, first, trained):
    train(policy, tmp_path, *game(tmp_path, "return Observation('', done=True)", first=first), "eval.every=1")
    episodes, _ = read_episodes(tmp_path / "run/episodes/train-000001.parquet")
    assert sorted({each.assignment.task for each in episodes}) == trained
    assert metrics(tmp_path / "run")[-1]["train/set_aside"] == 2 * (4 - len(trained))


def test_a_resume_refuses_an_edit_to_a_file_that_one_task_reads_and_ignores_scratch_files(policy, tmp_path):
    (level := tmp_path / "level.txt").write_text("easy")
    step = f"""
    from pathlib import Path
    Path("{tmp_path}/scratch.txt").write_text(action)
    return Observation(Path("{level}" if self.task == "train2" else "{tmp_path}/scratch.txt").read_text(), done=True)
    """
    settings = [*game(tmp_path, step), "run.resume=true"]
    train(policy, tmp_path, *settings)
    (tmp_path / "scratch.txt").unlink()
    level.write_text("hard")
    with pytest.raises(ConfigError, match=r"level\.txt has changed.*\n.*accept_changes=\[env\.name\]"):
        train(policy, tmp_path, *settings, "run.rounds=2")
    train(policy, tmp_path, *settings, "run.rounds=2", "run.accept_changes=[env.name]")
    assert "resuming after round 2" in train(policy, tmp_path, *settings, "run.rounds=2")
