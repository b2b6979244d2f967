"""`t2spo play`: one episode, with the keyboard as its policy."""

import re

import envs
from envs import Turn
from t2spo_ray.config import Config

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def play(config: Config, task: str | None, *, prompts: bool) -> None:
    """Play one episode from standard input."""
    env_spec = envs.load(config.env)
    prompter = env_spec.prompter(think=config.thinks)
    word = prompter.prompt if config.env.context == "window" else prompter.message
    past: list[Turn] = []
    with env_spec.opened() as env:
        task = task or env.tasks(config.env.split)[0]
        now, score = env.reset(task), 0.0
        _say(f"task {task}. Type a command, or #N for the one with that number; Ctrl-D leaves.")
        while not now.done and len(past) < config.env.max_steps:
            numbered = {f"#{number}": action for number, action in enumerate(prompter.choices(past, now), 1)}
            _say(f"\n{word(past, now) if prompts else now.text}\n")
            for number, action in numbered.items():
                _say(f"{number:>5} {action}")
            try:
                typed = input("> ").strip()
            except EOFError:
                return _say(f"\nleft after {len(past)} steps")
            past.append(Turn(now.text, numbered.get(typed) or prompter.command(typed), now.actions))
            now = env.step(past[-1].action)
            score += now.reward
    return _say(f"\n{now.text}\n\n{now.ending} after {len(past)} steps, with a score of {score:g}")


def _say(text: str) -> None:
    """Print an environment's text, with its control characters shown and not obeyed."""
    print(_CONTROL.sub(lambda match: ascii(match[0])[1:-1], text))
