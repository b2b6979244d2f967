"""Turns a state into text, using only what the agent has seen and done."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from jinja2 import StrictUndefined, Template

from envs.protocol import Observation, Turn
from t2spo_ray.types import StateView


class Prompter:
    """The policy's prompt and the estimator's texts for a state, given the earlier turns and the observation.

    It suits any environment whose first observation states the task. A subclass overrides the parts it knows better.
    """

    role = "You are an agent in a text environment, and you act by typing commands."
    max_action_chars = 200
    """A rambling action is cut where it is shown again, so that it cannot fill the prompt."""
    tags = True
    """Whether the policy is asked to put its action in tags."""
    _has_own_template = False

    def __init__(self, style: str, window: int, *, think: bool) -> None:
        self._template = _compile(Path(__file__).with_name(f"{style}.jinja").read_text(encoding="utf-8"))
        self.style = style
        self.window = window
        self.think = think

    def use_template(self, source: str) -> None:
        """Word prompts with this Jinja template, in place of the style's."""
        self._template = _compile(source)
        self._has_own_template = True

    def prompt(self, past: Sequence[Turn], now: Observation) -> str:
        """The text that the policy reads before it acts."""
        return self._template.render(
            self.state(past, now),
            role=self.role,
            steps=len(past),
            recent=self.recent(past, now),
            actions=self.shown_actions(now),
            standing=self.standing_actions(past, now),
            think=self.think,
            tags=self.tags,
        )

    def message(self, past: Sequence[Turn], now: Observation) -> str:
        """The user's message for this step of a conversation, in which the earlier steps are still in view."""
        if self._has_own_template or self.style == "compact" or (self.tags and not past):
            return self.prompt(past, now)
        text = self.scene(now.text) if past else now.text
        if not past and now.goal not in text:
            text = f"{now.goal}\n{text}"
        actions = self.shown_actions(now)
        return "\n".join([text, "", "Admissible actions:", *actions]) if actions else text

    def state(self, past: Sequence[Turn], now: Observation) -> dict[str, str]:
        """The texts that the estimator reads, one for each name in `estimator.state_fields`."""
        return {
            "task": self.goal(past, now),
            "deeds": ", ".join(self.deeds(past, now)) or "nothing",
            "window": "\n".join(f"{turn.observation}\n> {turn.action}" for turn in self.recent(past, now)),
            "observation": self.scene(now.text),
        }

    def goal(self, past: Sequence[Turn], now: Observation) -> str:
        """The task in words: as the environment stated it, or else from the first observation."""
        return now.goal or self.task(past[0].observation if past else now.text)

    def task(self, first: str) -> str:
        """The task in words, from the episode's first observation."""
        return first

    def scene(self, text: str) -> str:
        """An observation without what `task` already says."""
        return text

    def deeds(self, past: Sequence[Turn], now: Observation) -> list[str]:
        """The action history: the earlier actions that still matter, and that the observation may not show."""
        taken = [turn.action for turn in past if (turn.action in turn.actions if turn.actions else turn.action)]
        return [action[: self.max_action_chars] for action in taken[-10:]]

    def identity(self, past: Sequence[Turn], now: Observation) -> str:
        """A key that is equal for equivalent states of a task. Graph credit merges such states.

        If it is empty, as by default, two states are equal only if their whole histories are.
        """
        return ""

    def recent(self, past: Sequence[Turn], now: Observation) -> list[Turn]:
        """The last `env.window` turns, as the prompt shows them."""
        turns = past[max(0, len(past) - self.window) :]
        return [Turn(self.scene(turn.observation), turn.action[: self.max_action_chars]) for turn in turns]

    def shown_actions(self, now: Observation) -> list[str]:
        """The admissible commands that the prompt lists."""
        return now.actions

    def standing_actions(self, past: Sequence[Turn], now: Observation) -> list[str]:
        """Commands that are admissible at nearly every step of this episode. The `shared` prompt lists them first."""
        return []

    def choices(self, past: Sequence[Turn], now: Observation) -> list[str]:
        """Whole commands to choose from: for constrained replies, and for a warm start's random steps."""
        return now.actions

    def command(self, action: str) -> str:
        """The command that the environment gets for the action in a free-text reply."""
        return action

    def admits(self, command: str, now: Observation) -> bool:
        """Whether a command is admissible."""
        return command in now.actions if now.actions else bool(command)


def _compile(source: str) -> Template:
    return Template(source, trim_blocks=True, undefined=StrictUndefined)


def view_state(prompter: Prompter, past: Sequence[Turn], now: Observation, fields: Sequence[str]) -> StateView:
    """What an episode records of a state. `fields` are `estimator.state_fields`."""
    texts = prompter.state(past, now) if fields else {}
    identity = str(prompter.identity(past, now))
    key = identity and hashlib.blake2b(identity.encode(errors="backslashreplace"), digest_size=8).hexdigest()
    return StateView(tuple(texts[field] for field in fields), tuple(now.actions), tuple(prompter.deeds(past, now)), key)
