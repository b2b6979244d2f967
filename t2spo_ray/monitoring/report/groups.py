"""What the page shows of a group: its episodes, and each step's texts, numbers and states."""

import pyarrow as pa
from tokenizers import Tokenizer

from t2spo_ray.method.transitions import Transitions
from t2spo_ray.monitoring.report.encoding import Json, image_url, rounded, shortened
from t2spo_ray.monitoring.report.terms import explanations
from t2spo_ray.monitoring.report.tokens import marked
from t2spo_ray.pictures import Picture
from t2spo_ray.runs.episode_file import decode_steps
from t2spo_ray.types import steps_of

NUMBERS = ["advantage", "credit", "state_value", "action_value", "distance", "gae_decay"]


def describe_group(
    rows: pa.Table, pictures: dict[str, Picture], tokenizer: Tokenizer | None, limit: int | None
) -> Json:
    """The page's data for a group's rows of an episode file, with each text and image cut to the size `limit`.

    A text is given by its place in `texts`, since most come several times. So are a prompt's lines, and images.
    """
    texts: dict[str, int] = {}

    def place(text: str) -> int:
        return texts.setdefault(text, len(texts))

    episodes, _ = decode_steps(rows, pictures)
    seen = dict.fromkeys(each for episode in episodes for _, shown in episode.observations for each in shown)
    images = {picture: at for at, picture in enumerate(seen)}
    graph = Transitions.of(episodes)
    stored = rows.select([*NUMBERS, "note", "token_advantages"]).to_pylist()
    steps = []
    for at, (step, row, explained) in enumerate(zip(steps_of(episodes), stored, explanations(rows), strict=True)):
        numbers = {name: row[name] for name in NUMBERS}
        numbers |= {"reward": step.reward, "scale": explained.scale, "td_error": explained.td_error}
        marks = {"malformed": step.malformed, "inadmissible": not step.admissible, "reply cut off": step.reply_cut}
        shown: Json = {name: value for name, number in numbers.items() if (value := rounded(number)) is not None}
        shown |= {
            "observation": place(step.observation),
            "images": [images[each] for each in step.images],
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
        if tokenizer and len(step.reply.ids) and len(step.text) <= (limit or len(step.text)):
            shown["tokens"] = marked(step.reply, tokenizer, row["token_advantages"])
        steps.append(shown)
    in_order = iter(steps)
    described = [
        {
            "member": episode.assignment.member,
            "ending": episode.shown_ending,
            "score": rounded(episode.score),
            "steps": [next(in_order) for _ in episode.steps],
            "end": place(episode.final_observation),
            "images": [images[each] for each in episode.final_images],
            "error": place(episode.error),
            "overflowed": episode.overflowed,
        }
        for episode in episodes
    ]
    largest = max([0, *map(len, texts), *(len(picture.data) for picture in images)])
    return {
        "type": episodes[0].task_type if episodes else "",
        "goal": shortened(episodes[0].goal, limit) if episodes else "",
        "hasSuccess": any(episode.states_success for episode in episodes),
        "episodes": described,
        "texts": [shortened(text, limit) for text in texts],
        "images": [image_url(picture, limit) for picture in images],
        "shortened": limit is not None and largest > limit,
    }
