"""An episode as the model saw it: its tokens, decoded with the chat template's marks."""

import re
from collections.abc import Callable

from t2spo_ray.text import redacted
from t2spo_ray.types import Episode

PLACEHOLDERS = re.compile(r"(<[^<>\s]+>)\1{3,}")
"""The run of tokens that stands for an image."""


def transcript(episode: Episode, decode: Callable[[list[int]], str], limit: int) -> str:
    """Lines that begin with `|` for what the model read, and `>` for what it wrote. Over `limit`, the middle is cut.

    A prompt that goes on from the step before shows only what it adds.
    """
    lines = []
    seen = ""
    for step in episode.steps:
        prompt, reply = decode(step.prompt.tolist()), decode(step.reply.ids.tolist())
        for mark, text in {"|": prompt.removeprefix(seen), ">": reply}.items():
            short = PLACEHOLDERS.sub(lambda run: f"{run[1]} x {run[0].count(run[1])}", redacted(text))
            lines += [f"  {mark} {line}" for line in short.strip("\n").split("\n")]
        seen = prompt + reply
    shown = "\n".join(lines)
    if len(shown) > limit:
        half = (limit + 1) // 2
        shown = (
            f"{shown[:half]}\n  ... {len(shown) - 2 * half:,} more characters (run.episode_chars) ... {shown[-half:]}"
        )
    result = f"{episode.shown_ending}, with a score of {episode.score:g}"
    return f"an episode of {episode.assignment.task}, as the model read (|) and wrote (>) it: {result}\n{shown}"
