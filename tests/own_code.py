"""A user's reward, environment and task files, and small runs of them in this process."""

import json
from textwrap import dedent

from actors.rollout.rewards import Feedback
from t2spo_ray.config.loading import load_config
from tests.chats import play_config
from tests.commands import command

BRIEF = ["run.rounds=1", "run.ray=false", "eval.every=0", "wandb.mode=disabled", "algorithm.name=grpo"]
BRIEF += ["rollout={tasks: 4, group_size: 2, max_reply_tokens: 2}", "env.max_steps=2", "model.chat_template=hermes"]
GAME = """
from envs import Observation

class Game:
    def tasks(self, split): return [f"{split}{n}" for n in range(4)]
    def reset(self, task):
        self.task, self.past = task, []
        return Observation(FIRST)
    def step(self, action):
        self.past.append(action)
"""


def write(file, text):
    """The folder's name makes the text unique, since a process runs each text once."""
    file.write_text(f"{dedent(text)}\n# {file}\n")
    return file


def rows(file, *items):
    file.write_text("".join(json.dumps(item) + "\n" for item in items))
    return file


def game(folder, step, members="", first='"Go."'):
    """The settings for an environment of free text. `step` is that method's body, and `members` are the class's."""
    lines = [f"        {line}" for line in dedent(step).strip().splitlines()]
    lines += [f"    {line}" for line in dedent(members).strip().splitlines()]
    file = write(folder / "game.py", GAME.replace("FIRST", first) + "\n".join(lines))
    return [f"env.name={file}", "env.reply=text", "env.context=conversation"]


def reward(folder, source):
    """The settings for one task, whose answer is `red`, and a file that defines `reward`."""
    tasks = rows(folder / "tasks.jsonl", {"prompt": "Which colour?", "answer": "red"})
    return [f"env.reward={write(folder / 'reward.py', source)}:reward", f"env.tasks.train={tasks}"]


def group(settings, replies, *overrides):
    """A group with an episode for each reply, which is the same in every step and replay, as a run trains on it."""
    config = load_config("agent", [*settings, "rollout.retries=0", "rollout.retry_seconds=0", *overrides])
    task = "train:1" if config.env.reward else "train0"
    episodes, _ = play_config(config, dict(enumerate(replies)), [task] * len(replies), set_aside=True)
    return Feedback().completed(episodes, {"": None})


def train(policy, folder, *overrides):
    """The output of one small round of GRPO, in `folder / "run"`."""
    return command("train", "agent", *BRIEF, f"model.name={policy}", f"run.dir={folder}/run", *overrides)
