"""Counts the tokens in one pass of the learner over a paper-scale batch, for each prompt and way to shuffle.

    python -m benchmarks.tokens ALFWORLD WEBSHOP

The arguments are the data folders. Each row also gives its saving against the first.
"""

import sys
from itertools import product

import numpy as np
import torch

from benchmarks.real_work import reply_length, scripted_prompts
from learner.batching import Row, plan_microbatches, plan_minibatches
from t2spo_ray.config import Config
from t2spo_ray.config.loading import load_config
from t2spo_ray.modeling.packing import Pack
from t2spo_ray.studies.tables import table
from t2spo_ray.types import Assignment, Episode, Reply, Step

REPLY = 100


def episodes_of(config: Config) -> list[Episode]:
    rng, size, found = np.random.default_rng(0), config.rollout.group_size, []
    for number, prompts in enumerate(scripted_prompts(config.env, config.rollout.tasks, size)):
        replies = (
            rng.integers(40_000, size=reply_length(REPLY, number, at), dtype=np.int32) for at in range(len(prompts))
        )
        steps = [
            Step("", (), p, Reply(r, r.astype(np.float32)), "", "", False, True, 0)
            for p, r in zip(prompts, replies, strict=True)
        ]
        found.append(Episode(Assignment("", 1, *divmod(number, size), 0, 1.0), steps, "truncated", ""))
    return found


def learner_tokens(episodes: list[Episode], config: Config, *, by_group: bool) -> int:
    rows, total = [Row(step.prompt, step.reply.ids) for episode in episodes for step in episode.steps], 0
    for chosen in plan_minibatches(episodes, config.learner.minibatch, 0, whole=False, by_group=by_group):
        for group in plan_microbatches(rows, chosen, config.learner.microbatch_tokens, 1, True)[0]:
            total += Pack.of([rows[at].inputs for at in group], torch.device("cpu")).tokens.numel()
    return total


def main() -> None:
    rows = []
    for recipe, data in zip(("alfworld-1.5b", "webshop-1.5b"), sys.argv[1:], strict=True):
        configs = {
            style: load_config(recipe, [f"env.data={data}", f"env.prompt={style}"]) for style in ("full", "shared")
        }
        played = {style: episodes_of(config) for style, config in configs.items()}
        ways = [*product(configs, ("steps", "groups"))]
        counts = [learner_tokens(played[style], configs[style], by_group=by == "groups") for style, by in ways]
        rows += [
            [recipe, *way, f"{count:,}", f"{counts[0] / count:.2f}"] for way, count in zip(ways, counts, strict=True)
        ]
    print(table(["recipe", "env.prompt", "learner.shuffle", "tokens", "times fewer"], rows))


if __name__ == "__main__":
    main()
