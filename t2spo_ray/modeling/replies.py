"""The format of a reply: reasoning in think tags, then an action in action tags."""

import re

TAGS = ("<think>", "</think>", "<action>", "</action>")
ACTION = re.compile(r"<action>((?:(?!<action>).)*?)</action>", re.DOTALL)
REASONING = re.compile(r"<think>.*?(?:</think>|\Z)", re.DOTALL)


def format_reply(action: str, thought: str | None = None) -> str:
    """The well-formed reply that takes this action."""
    return ("" if thought is None else f"<think>{thought}</think>") + f"<action>{action}</action>"


def parse_reply(text: str, *, think: bool, opened: bool = False) -> tuple[str, bool]:
    """The reply's action, and whether the reply is malformed.

    Reasoning runs from `<think>` to `</think>`, or to the end if that never comes. With `opened`, the chat template
    has already written the first `<think>`. The action is the first outside reasoning, which may quote others. With
    `think`, reasoning must come before it; if none does, the reply is malformed but its action is still taken.
    """
    for number, outside in enumerate(REASONING.split("<think>" * opened + text)):
        if match := ACTION.search(outside):
            action = match[1].strip()
            return action, not action or (think and number == 0)
    return "", True
