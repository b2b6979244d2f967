"""`t2spo play`: one episode, with the keyboard as its policy."""

import ast
import json

import envs
from actors.rollout.episode import Decision, Situation
from actors.rollout.loop import play_in_turn
from actors.rollout.policies import scripted
from envs.mix import in_mix
from t2spo_ray.config import Config
from t2spo_ray.config.loading import with_settings
from t2spo_ray.errors import UserCodeError
from t2spo_ray.text import printable
from t2spo_ray.types import Assignment, ToolCall


def play(config: Config, task: str | None, *, prompts: bool) -> None:
    """Play one episode from standard input."""
    config = with_settings(config, {"rollout.retries": 0})
    env_spec = envs.load(config.env)
    name, first = next(iter(env_spec.members.items()))
    task = task or in_mix(name, first.checked_tasks(first.config.split)[0])
    steps = 0

    async def keyboard(situation: Situation) -> Decision:
        nonlocal steps
        steps = len(situation.past)
        numbered = {f"#{number}": action for number, action in enumerate(situation.choices(), 1)}
        _say(f"\n{_prompt(situation) if prompts else situation.now.text}\n")
        for number, action in numbered.items():
            _say(f"{number:>5} {action}")
        for tool in (schema["function"] for schema in situation.tools):
            arguments = ", ".join(f"{name}=…" for name in tool["parameters"].get("properties", ()))
            _say(f" tool {tool['name']}({arguments})  {tool['description']}")
        typed = input("> ").strip()
        call = _tool_call(typed) if situation.tools else None
        return scripted(call or numbered.get(typed) or situation.prompter.command(typed), situation.config)

    _say(f"task {task}. Type a command, or #N for the one with that number; Ctrl-D leaves.")
    try:
        (episode,) = play_in_turn(keyboard, env_spec, config, [Assignment(task, 0, 0, 0, 0, 1.0)])
    except EOFError:
        _say(f"\nleft after {steps} steps")
    else:
        if episode.error:
            raise UserCodeError(f"the environment raised an error:\n{episode.error}")
        _say(f"\n{episode.final_observation}\n")
        _say(f"{episode.shown_ending} after {len(episode.steps)} steps, with a score of {episode.score:g}")


def _prompt(situation: Situation) -> str:
    """The messages that are new in this step, under their roles; and at first, the tools' schemas."""
    messages = situation.messages
    if len(messages) == 1 and not situation.tools:
        return messages[0]["content"]
    replies = [at for at, each in enumerate(messages) if each["role"] == "assistant" and situation.past]
    parts = [f"[tool schema]\n{json.dumps(tool)}" for tool in situation.tools if not situation.past]
    parts += [f"[{each['role']}]\n{each['content']}" for each in messages[max(replies, default=-1) + 1 :]]
    return "\n\n".join(parts)


def _tool_call(typed: str) -> ToolCall | None:
    """The call in a text such as `add(a=1, b=2)`, or None if it has another form."""
    try:
        match ast.parse(typed, mode="eval").body:
            case ast.Call(ast.Name(name), [], keywords):
                return ToolCall(name, {str(each.arg): ast.literal_eval(each.value) for each in keywords})
    except (SyntaxError, ValueError):
        pass
    return None


def _say(text: str) -> None:
    print(printable(text))
