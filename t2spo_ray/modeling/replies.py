"""The format of a reply: reasoning in think tags, then an action in action tags."""

import re

TAGS = ("<think>", "</think>", "<action>", "</action>")
ACTION = re.compile(r"<action>((?:(?!<action>).)*?)</action>", re.DOTALL)


def format_reply(action: str, thought: str | None = None) -> str:
    """The well-formed reply that takes this action."""
    return ("" if thought is None else f"<think>{thought}</think>") + f"<action>{action}</action>"


def parse_reply(text: str, *, think: bool) -> tuple[str, bool]:
    """The reply's action, and whether the reply is malformed.

    The action is the first after the reasoning, since reasoning may quote others. Where only the reasoning
    is missing, the reply is malformed but its action is still taken.
    """
    thought, closed, answer = text.partition("</think>")
    match = ACTION.search(answer if closed else text)
    action = match[1].strip() if match else ""
    return action, not action or (think and not (closed and "<think>" in thought))
