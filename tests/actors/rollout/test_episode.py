"""Every kind of policy plays through the one episode loop."""

import envs
from actors.rollout.demonstrations import demonstrations
from t2spo_ray.config.loading import load_config
from tests import chats
from tests.commands import ROOT, command

CALCULATOR = ROOT / "examples/calculator.py"
TOOLS = ["env.context=conversation", "env.reply=tools", "rollout.constrained=false"]
SPEC = """
import envs

class Gate:
    blocking = False
    def tasks(self, split):
        return [f"{split}-iron", f"{split}-oak"]
    def reset(self, task):
        return envs.Observation("A gate.", ["open", "wait"])
    def step(self, action):
        return envs.Observation("Over.", [], float(action == "open"), True, action == "open")
    def close(self):
        pass

class GateSpec(envs.EnvSpec):
    def make(self):
        return Gate()
    def teacher(self, env, first, rng):
        return lambda past, now: "open"
    def task_type(self, task):
        return task.partition("-")[2]
"""


def test_a_person_can_call_tools():
    output = command("play", CALCULATOR, *TOOLS, "--task=2 + 3", input="add(a=2, b='x')\nadd(a=2, b=3)\nIt is 5.\n")
    assert "tool add(a=…, b=…)  Add two numbers." in output
    assert "Error: b:" in output and "\n5\n" in output
    assert "success after 3 steps" in output


def test_the_warm_start_calls_tools_and_ends_its_episodes(tmp_path):
    ended = tmp_path / "ended"
    notice = (
        f"\n    def end_episode(self):\n        with open({str(ended)!r}, 'a') as file:\n            file.write('x')\n"
    )
    (file := tmp_path / "calculator.py").write_text(CALCULATOR.read_text() + notice)
    config = load_config("agent", [f"env.name={file}", *TOOLS, "warmstart.episodes=5"])
    lessons = demonstrations(envs.load(config.env), config)
    assert ["tool_calls" in lesson.reply for lesson in lessons] == [True, False] * 5
    assert ended.read_text() == "x" * 5


def test_a_file_can_give_a_whole_spec(tmp_path):
    (file := tmp_path / "gate.py").write_text(SPEC)
    (episode,), _ = chats.play(file, ["open"], "env.reply=text")
    assert (episode.success, episode.task_type) == (True, "iron")
    config = load_config("agent", [f"env.name={file}", "env.reply=text", "warmstart={episodes: 3, noise: 0}"])
    assert [lesson.reply["content"] for lesson in demonstrations(envs.load(config.env), config)] == ["open"] * 3
