"""What the page shows of a group: its episodes, and each step's texts, numbers and states."""

import pyarrow as pa
from tokenizers import Tokenizer

from t2spo_ray.method.transitions import Transitions
from t2spo_ray.monitoring.report.encoding import Json, rounded, shortened
from t2spo_ray.monitoring.report.terms import explanations
from t2spo_ray.monitoring.report.tokens import marked, token_texts
from t2spo_ray.runs.episode_file import decode_steps
from t2spo_ray.types import steps_of

NUMBERS = ["advantage", "credit", "state_value", "action_value", "distance", "gae_decay"]


def describe_group(rows: pa.Table, tokenizer: Tokenizer | None, text_limit: int | None) -> Json:
    """The page's data for a group's rows of an episode file, with texts shortened to `text_limit` characters.

    A text is given by its place in `texts`, since most come several times. So is each line of a prompt.
    """
    texts: dict[str, int] = {}

    def place(text: str) -> int:
        return texts.setdefault(text, len(texts))

    episodes, _ = decode_steps(rows)
    graph = Transitions.of(episodes)
    stored = rows.select([*NUMBERS, "note", "token_texts", "token_advantages"]).to_pylist()
    steps = []
    for at, (step, row, explained) in enumerate(zip(steps_of(episodes), stored, explanations(rows), strict=True)):
        numbers = {name: row[name] for name in NUMBERS}
        numbers |= {"reward": step.reward, "scale": explained.scale, "td_error": explained.td_error}
        marks = {"malformed": step.malformed, "inadmissible": not step.admissible, "reply cut off": step.reply_cut}
        shown: Json = {name: value for name, number in numbers.items() if (value := rounded(number)) is not None}
        shown |= {
            "observation": place(step.observation),
            "reply": place(step.text),
            "action": place(step.action),
            "note": place(row["note"]),
            "sentence": place(explained.sentence),
            "terms": [(place(name), rounded(value)) for name, value in explained.terms.items()],
            "marks": [name for name, applies in marks.items() if applies],
            "source": int(graph.source[at]),
            "target": int(graph.target[at]),
        }
        if len(prompt := step.prompt):
            lines = tokenizer.decode(prompt.tolist(), skip_special_tokens=False) if tokenizer else ""
            shown |= {"length": len(prompt), "prompt": [*map(place, lines.splitlines(keepends=True))]}
        pieces = row["token_texts"] or (tokenizer and token_texts(step.reply, tokenizer))
        if pieces and len(step.text) <= (text_limit or len(step.text)):
            shown["tokens"] = marked(step.reply, pieces, row["token_advantages"])
        steps.append(shown)
    in_order = iter(steps)
    described = [
        {
            "member": episode.assignment.member,
            "ending": episode.shown_ending,
            "score": rounded(episode.score),
            "steps": [next(in_order) for _ in episode.steps],
            "end": place(episode.final_observation),
            "error": place(episode.error),
            "overflowed": episode.overflowed,
        }
        for episode in episodes
    ]
    return {
        "type": episodes[0].task_type if episodes else "",
        "goal": shortened(episodes[0].goal, text_limit) if episodes else "",
        "hasSuccess": any(episode.states_success for episode in episodes),
        "episodes": described,
        "texts": [shortened(text, text_limit) for text in texts],
        "shortened": text_limit is not None and any(len(text) > text_limit for text in texts),
    }
