"""An environment in a user's own file, `t2spo play`, and working folders whose names clash with ours."""

import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import envs
from actors.driver import preflight
from t2spo_ray.errors import ConfigError
from tests.commands import ROOT, environment
from tests.helpers import lessons, play, small
from tests.shops import write

EXAMPLE = ROOT / "examples/hallway.py"
LEAST = """
from envs import Observation

class Echo:
    def tasks(self, split):
        return [split]

    def reset(self, task):
        return Observation("Say Yes.", ["Yes", "No"])

    def step(self, action):
        return Observation("Heard " + action, reward=0.25, done=True, success=action == "Yes")
"""
GYM = """
import gymnasium
from envs import GymText

class Counting(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Text(9)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.left = int(self.np_random.integers(1, 4))
        return str(self.left), {"actions": ["down", "wait", "quit"]}

    def step(self, action):
        self.left -= action == "down"
        won = self.left == 0
        return str(self.left), float(won), won or action == "quit", False, {"actions": ["down", "wait", "quit"]}

class Game(GymText):
    def __init__(self):
        super().__init__(gymnasium.wrappers.TimeLimit(Counting(), 3))
"""


def saved(folder, source, *overrides, suffix=""):
    (folder / "mine.py").write_text(source)
    return small(f"env.name={folder}/mine.py{suffix}", *overrides)


def command(*arguments, cwd, typed="", module=True):
    start = [sys.executable, "-m", "t2spo_ray"] if module else [Path(sys.executable).with_name("t2spo")]
    return subprocess.run([*start, *arguments], cwd=cwd, env=environment(), input=typed, capture_output=True, text=True)


def test_three_methods_are_enough_and_actions_keep_their_case(policy, tmp_path):
    episodes = play(policy, saved(tmp_path, LEAST, "rollout.temperature=50"))
    assert {(e.final_observation, e.ending, e.score) for e in episodes} == {
        ("Heard Yes", "success", 0.25),
        ("Heard No", "failure", 0.25),
    }
    assert envs.load(saved(tmp_path, LEAST).env).prompter(think=True).command("Yes") == "Yes"


def test_a_gymnasium_environment_wins_fails_and_is_cut_off(policy, tmp_path):
    episodes = play(
        policy, saved(tmp_path, GYM, "rollout.temperature=50", "rollout.tasks=16", "env.success_threshold=1")
    )
    assert {episode.ending for episode in episodes} == {"success", "failure", "truncated"}
    for episode in episodes:
        assert episode.success == (episode.final_observation == "0") == episode.score
        assert (episode.ending == "failure") == (episode.steps[-1].action == "quit")
    assert len({(episode.assignment.task, episode.steps[0].observation) for episode in episodes}) == 16


def test_a_node_that_lacks_the_file_makes_the_spec_from_its_sources(tmp_path):
    config = saved(tmp_path, "\ufeff" + LEAST.replace("\n", "\r\n")).env
    sources = envs.load(config).sources
    (tmp_path / "mine.py").unlink()
    assert envs.load(config, sources).make().reset("a").text == "Say Yes."


def test_options_a_named_class_a_neighbour_and_a_prompter(tmp_path):
    (tmp_path / "neighbour_of_mine.py").write_text("WORD = 'hello'")
    source = LEAST + textwrap.dedent("""
        import envs, neighbour_of_mine

        class Other(Echo):
            class prompter(envs.Prompter):
                role = neighbour_of_mine.WORD

            def __init__(self, size, data, loud=False):
                self.given = size, data, loud
    """)
    options = ["env.options.size=3", "env.options.loud=true", "env.data=here", "env.prompt=full"]
    env_spec = envs.load(saved(tmp_path, source, *options, suffix=":Other").env)
    assert env_spec.make().inner.given == (3, "here", True)
    prompt = env_spec.prompter(think=True).prompt([], env_spec.make().reset("a"))
    assert prompt.startswith("hello\n")
    assert "Your task: Say Yes." in prompt


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("class Echo:", "class Echo", r"line 4\n.*\n.*\nSyntaxError"),
        ("from envs", "from nowhere", r"mine\.py.*line 2(.|\n)*No module named 'nowhere'"),
        ("def step", "def act", "defines 0 classes with the methods reset, step"),
        ("[split]", "[]", "Echo.tasks must give a list"),
        ("[split]", "range(3)", "Echo.tasks must give strings"),
        ("[split]", "['a', 'a']", "'a' more than once"),
        ("[split]", "{}[split]", "KeyError: 'train'"),
        ('Observation("Say Yes.", ["Yes", "No"])', '"Say Yes.", {}', r"Echo\.reset must return.*GymText"),
        ('["Yes", "No"]', '"Yes"', "no list of strings"),
        ('["Yes", "No"]', "reward=float('nan')", "no finite number"),
        ('["Yes", "No"]', "reward=1e308", "within ±1,000,000,000"),
        ('["Yes", "No"]', "success=True", "success without done"),
        ("    def tasks", "    def __init__(self, size): ...\n    def tasks", "env.options.*'size'"),
        ("Say", "Do say", "no `expert` method"),
    ],
)
def test_a_fault_in_the_file_is_named_before_a_run_starts(tmp_path, old, new, message):
    with pytest.raises(ConfigError, match=message):
        preflight.load_env(saved(tmp_path, LEAST.replace(old, new)))


def test_with_no_expert_a_warm_start_can_imitate_random_actions(tmp_path):
    taught = lessons(saved(tmp_path, LEAST, "warmstart.mistakes=1"))
    assert {lesson.reply["content"] for lesson in taught} == {"<action>Yes</action>", "<action>No</action>"}


def test_constrained_replies_need_listed_actions(policy, tmp_path):
    with pytest.raises(ConfigError, match=r"lists no actions.*rollout\.constrained=false"):
        play(policy, saved(tmp_path, LEAST.replace(', ["Yes", "No"]', "")))


@pytest.mark.slow
def test_play_takes_commands_and_numbers(tmp_path):
    result = command("play", EXAMPLE, "--task", "0-1-2", cwd=tmp_path, typed="right\n#3\r\ndance\n#2\nunlock\n")
    assert "The key is with you. The door is 1 to the right." in result.stdout
    assert result.stdout.endswith("success after 5 steps, with a score of 1\n")
    assert command("play", cwd=tmp_path, typed="look\n").stdout.endswith("left after 1 steps\n")


def test_play_shows_control_characters_as_text(tmp_path):
    saved(tmp_path, LEAST.replace("Say Yes.", "\\x1b[2J [red]"))
    assert "\n\\x1b[2J [red]\n" in command("play", "mine.py", cwd=tmp_path).stdout


def test_a_working_folder_may_have_its_own_envs_and_configs(tmp_path):
    recipe = b"extends: quickstart\nenv.name: envs/mine.py"
    write(tmp_path, {"envs/mine.py": LEAST.encode(), "configs/__init__.py": b"", "configs/a.yaml": recipe})
    assert "success after" in command("play", "configs/a.yaml", cwd=tmp_path, typed="Yes\n").stdout


@pytest.mark.slow
@pytest.mark.parametrize("module", [True, False])
@pytest.mark.parametrize("marker", ["__init__.py", "notes.txt"], ids=["packages", "plain folders"])
def test_an_environment_imports_from_its_project_whatever_the_folders_are_called(tmp_path, marker, module):
    folders = ["envs", "learner", "actors", "utils"]
    files = {f"{folder}/{name}": b"WORD = 'Yes'" for folder in folders for name in (marker, "grade.py")}
    imports = "".join(f"from {folder}.grade import WORD\n" for folder in folders)
    write(tmp_path, files | {"envs/mine.py": (imports + LEAST.replace('== "Yes"', "== WORD")).encode()})
    assert "success after" in command("play", "envs/mine.py", cwd=tmp_path, typed="Yes\n", module=module).stdout


def test_whatever_string_an_environment_returns_is_plain_text(tmp_path):
    source = "import enum\nWord = enum.StrEnum('Word', 'yes')\n" + LEAST.replace(
        '"Say Yes.", ["Yes", "No"]', '"a\\udc80", [Word.yes]'
    )
    seen = envs.load(saved(tmp_path, source).env).make().reset("a")
    assert (seen.text, seen.actions, type(seen.actions[0])) == ("a?", ["yes"], str)


@pytest.mark.parametrize(
    ("reward", "info", "ending"), [(0.8, {}, "failure"), (1, {}, "failure"), (0.8, {"success": True}, "success")]
)
def test_a_game_that_ends_both_terminated_and_truncated(reward, info, ending):
    class Ending:
        def step(self, action):
            return "Out of turns.", reward, True, True, info

    assert envs.GymText(Ending()).step("guess").ending == ending
