"""What the page shows of a group: its episodes, each step's numbers, and its graph of states."""

import numpy as np

from t2spo_ray.method.transitions import Transitions
from t2spo_ray.monitoring.report.advantages import split_advantages
from t2spo_ray.monitoring.report.encoding import Json, rounded, shortened
from t2spo_ray.monitoring.report.expectations import Expectations, sentences
from t2spo_ray.monitoring.report.stored import StoredGroup, StoredRound
from t2spo_ray.monitoring.report.turns import calls_in, is_answered_by_tool, is_conversation
from t2spo_ray.types import steps_of


def describe_group(group: StoredGroup, round: StoredRound, text_limit: int | None) -> Json:
    """A group's data for the page, with texts shortened to `text_limit` characters.

    `steps` has a list for each column, through all the episodes; a column of nothing but NaN is left out. A text is
    given by its place in `texts`, since most come several times.
    """
    texts: dict[str, int] = {}

    def place(text: str) -> int:
        return texts.setdefault(text, len(texts))

    first = group.episodes[0]
    steps = steps_of(group.episodes)
    graph = Transitions.of(group.episodes)
    split = split_advantages(group, round.config.algorithm)
    expected = Expectations.of(group.steps)
    env = round.env_of(first.assignment.task)
    conversation = is_conversation(group.episodes, env)
    numbers = {
        "advantage": split.advantage,
        "outcomePart": split.outcome,
        "stepPart": split.step_part,
        "credit": group.estimates.credit,
        "before": expected.before,
        "after": expected.after,
        "prior": group.numbers("prior"),
    }
    columns: Json = {
        name: rounded(each) for name, each in numbers.items() if each is not None and np.isfinite(each).any()
    }
    columns |= {
        "observation": [place(step.observation) for step in steps],
        "reply": [place(step.text) for step in steps],
        "action": [place(step.action) for step in steps],
        "sentence": [*map(place, sentences(group, split, round.config.algorithm))],
        "cut": [int(step.reply_cut) for step in steps],
        "malformed": [int(step.malformed) for step in steps],
        "inadmissible": [int(not step.admissible) for step in steps],
        "reward": rounded(step.reward for step in steps),
        "note": [place(note) for note in group.estimates.note.tolist()],
        "source": graph.source.tolist(),
        "target": graph.target.tolist(),
    }
    if group.steps["token_texts"].null_count < len(steps):
        tokens = zip(*(group.steps[name].to_pylist() for name in ("token_texts", "token_advantages")), strict=True)
        columns["tokens"] = [_tokens(pieces, own, text_limit) for pieces, own in tokens]
    if conversation:
        columns["calls"] = [[*map(place, calls_in(step.action, step.text))] for step in steps]
        columns["toolAnswers"] = [int(is_answered_by_tool(step, env)) for step in steps]
    episodes = [
        {
            "member": episode.assignment.member,
            "ending": episode.shown_ending,
            "score": rounded([episode.score])[0],
            "length": len(episode.steps),
            "end": place(episode.final_observation),
            "error": place(episode.error),
            "overflowed": episode.overflowed,
        }
        for episode in group.episodes
    ]
    return {
        "number": first.assignment.group,
        "type": first.task_type,
        "hasSuccess": first.states_success,
        "goal": place(first.goal),
        "conversation": conversation,
        "system": place(env.system or ""),
        "advantages": split.source,
        "hasIdentities": not group.is_format_1,
        "measure": expected.measure,
        "episodes": episodes,
        "steps": columns,
        "texts": [shortened(text, text_limit) for text in texts],
        "shortened": text_limit is not None and any(len(text) > text_limit for text in texts),
    }


def _tokens(texts: list[str], advantages: list[float], text_limit: int | None) -> list[tuple[str, float]] | None:
    """A reply's tokens with their own advantages, unless it must be shortened. Those of one character are one."""
    if text_limit is not None and sum(map(len, texts)) > text_limit:
        return None
    ends = [at for at, text in enumerate(texts) if text]
    sums = np.diff(np.nan_to_num(advantages).cumsum()[ends], prepend=0)
    return [(texts[at], round(float(total), 3)) for at, total in zip(ends, sums, strict=True)]
