"""Counts the tokens in one pass of the learner over a paper-scale batch.

    python -m benchmarks.tokens ALFWORLD WEBSHOP

The arguments are the data folders. A recipe is counted with the settings of release fa69023, with only that release's
prompt or its way to shuffle, and as it is.
"""

import sys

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
RELEASED_BUDGETS = {"alfworld-1.5b": 4096, "webshop-1.5b": 4608}
"""`learner.microbatch_tokens` in the recipes of release fa69023."""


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


def learner_tokens(episodes: list[Episode], config: Config) -> int:
    by_group = config.learner.shuffle == "groups"
    rows, total = [Row.of(step) for episode in episodes for step in episode.steps], 0
    for chosen in plan_minibatches(episodes, config.learner.minibatch, 0, whole=False, by_group=by_group):
        for group in plan_microbatches(rows, chosen, config.learner.microbatch_tokens, 1, True)[0]:
            total += Pack.of([rows[at].inputs for at in group], torch.device("cpu")).tokens.numel()
    return total


def main() -> None:
    rows = []
    for (recipe, budget), data in zip(RELEASED_BUDGETS.items(), sys.argv[1:], strict=True):
        released = ["env.prompt=full", "learner.shuffle=steps", f"learner.microbatch_tokens={budget}"]
        ways = {"fa69023": released, "its prompt": released[:1], "its shuffle": released[1:2], "the recipe": []}
        configs = {way: load_config(recipe, [f"env.data={data}", *settings]) for way, settings in ways.items()}
        played = {"full": episodes_of(configs["fa69023"]), "shared": episodes_of(configs["the recipe"])}
        counts = {way: learner_tokens(played[config.env.prompt], config) for way, config in configs.items()}
        rows += [[recipe, way, f"{count:,}", f"{counts['fa69023'] / count:.2f}"] for way, count in counts.items()]
    print(table(["recipe", "settings", "tokens", "times fewer"], rows))


if __name__ == "__main__":
    main()
