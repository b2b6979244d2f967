"""A class either meets the environment's contract or is told why not."""

import pytest

import envs
from t2spo_ray.config import EnvConfig
from t2spo_ray.errors import ConfigError
from tests.chats import play

GAME = """
from envs import Observation, Prompter

class Game:
    def tasks(self, split):
        return [split]

    def reset(self, task):
        return Observation("A dark room.", goal="Find the key.")

    def step(self, action):
        return Observation("A hall.", reward=0.25, done={done})

    {member}
"""


def game(folder, member="", done=True):
    (folder / "game.py").write_text(GAME.format(member=member, done=done))
    return folder / "game.py"


@pytest.mark.parametrize(
    ("member", "meant"),
    [
        ("def task_types(self, task): ...", "`task_type`"),
        ("def end_episodes(self): ...", "`end_episode`"),
        ("def Score(self, episodes): ...", "`score`"),
        ("def judge(self, episodes): ...", "`score`"),
        ("is_blocking = True", "`blocking`"),
        ("wording = Prompter", "`prompter`"),
        ("def score(self, task, episodes): ...", r"score\(self, episodes\)"),
        ("def expert(self, observation): ...", r"expert\(self\)"),
    ],
)
def test_a_near_miss_is_refused_by_name(tmp_path, member, meant):
    with pytest.raises(ConfigError, match=rf"Game\.\w+ .*{meant}"):
        envs.load(EnvConfig(name=str(game(tmp_path, member))))


@pytest.mark.parametrize("name", ["episodes", "rollouts", "xs"])
def test_a_judge_is_known_whatever_its_argument_is_called(tmp_path, name):
    member = f"def score(self, {name}): return [7 + each.score for each in {name}]"
    (episode,), _ = play(game(tmp_path, member), ["go"], "env.reply=text")
    assert episode.score == 7.25


@pytest.mark.parametrize(
    "helper", ["score(self, answer)", "score(self, answer, more=1, *, most)", "judge(self, answer)"]
)
def test_a_method_that_the_class_uses_itself_is_its_own(tmp_path, helper):
    done = f"bool(self.{helper.partition('(')[0]})"
    (episode,), _ = play(game(tmp_path, f"def {helper}: ...", done), ["go"], "env.reply=text")
    assert episode.score == 0.25


@pytest.mark.parametrize("context", ["window", "conversation"])
def test_a_stated_goal_is_in_every_prompt_and_is_the_episodes(tmp_path, context):
    settings = ["env={reply: text, max_steps: 3, window: 0}", f"env.context={context}"]
    (episode,), engine = play(game(tmp_path, done=False), ["go"], *settings)
    prompts = [engine.chat.tokenizer.decode(step.prompt) for step in episode.steps]
    assert episode.goal == "Find the key." and [prompt.count("Find the key.") for prompt in prompts] == [1, 1, 1]
    assert ("A dark room." in prompts[-1]) == (context == "conversation")


def test_an_unknown_name_and_a_missing_argument_are_explained():
    with pytest.raises(ConfigError, match="Did you mean alfworld"):
        envs.load(EnvConfig(name="alfwrld"))
    with pytest.raises(ConfigError, match="write gem:ID"):
        envs.load(EnvConfig(name="gem"))
