"""Which tokens of a step the model must see, and how steps are grouped into forward passes."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from t2spo_ray.modeling.packing import covering
from t2spo_ray.prompt import NO_PROMPT, Prompt
from t2spo_ray.types import Episode, Floats, Mask, Step, Tokens

PATH_SLACK = 3
"""Attention copies a shared prefix's keys for each row. A micro-batch's may be this many times the token budget."""


@dataclass(frozen=True)
class Row:
    """One environment step as tokens: its prompt, its reply, and the mask that the reply was sampled under."""

    prompt: Prompt
    reply: Tokens
    allowed: list[Mask] | None = None
    joined: Prompt | None = None
    """A sequence that begins with the prompt and the reply, if there is one already."""

    @classmethod
    def of_steps(cls, steps: Sequence[Step]) -> "list[Row]":
        """The steps' rows. A conversation's turns are views of its last one, so that it takes linear space."""
        rows = []
        tokens = NO_PROMPT
        for step in reversed(steps):
            prompt = step.whole_prompt
            own = Prompt.joined(prompt, step.reply.ids)
            if not tokens.starts_with(own):
                tokens = own
            rows.append(cls(tokens[: len(prompt)], step.reply.ids, step.reply.allowed, tokens))
        return rows[::-1]

    @classmethod
    def of_prompt(cls, prompt: Prompt) -> "Row":
        """The row of a state alone, with no reply."""
        return cls(prompt, NO_PROMPT.ids, joined=prompt)

    @cached_property
    def unforced(self) -> np.ndarray:
        """The positions in the reply where constrained decoding left a choice. The other tokens have probability 1.

        Under a grammar, every position counts as a choice.
        """
        return np.flatnonzero([len(mask) > 1 for mask in self.allowed]) if self.allowed else np.arange(len(self.reply))

    @cached_property
    def inputs(self) -> Prompt:
        """The tokens that the model must see: up to the last one that predicts an unforced token."""
        joined = Prompt.joined(self.prompt, self.reply) if self.joined is None else self.joined
        return joined[: len(self.prompt) + self.unforced.max(initial=0)]


def token_weights(episodes: Sequence[Episode], loss_mean: str) -> Floats | None:
    """By step, the weight of each of its tokens that makes all steps or all episodes weigh the same."""
    lengths = [np.array([len(step.reply.ids) for step in episode.steps], float) for episode in episodes]
    if loss_mean == "steps":
        return 1 / np.concatenate(lengths)
    return np.concatenate([np.full(len(each), 1 / each.sum()) for each in lengths]) if loss_mean == "episodes" else None


def plan_minibatches(
    episodes: Sequence[Episode], size: int, seed: int, *, whole: bool, by_group: bool = False
) -> list[list[int]]:
    """The steps' numbers, shuffled and split into mini-batches of at most `size`.

    Steps that can share a pass stay next to each other: those of an episode with `whole`, and else those whose prompt
    goes on from the step before. `by_group` keeps each group's steps together too.
    """
    runs: list[list[int]] = []
    steps = ((episode, at, step) for episode in episodes for at, step in enumerate(episode.steps))
    for number, (episode, at, step) in enumerate(steps):
        before = episode.steps[at - 1].whole_prompt
        prompt = step.whole_prompt
        goes_on = len(before) < len(prompt) and prompt.starts_with(before)
        if not (at and (whole or goes_on)):
            runs.append([])
        runs[-1].append(number)
    rng = np.random.default_rng(seed)
    order = np.concatenate([runs[at] for at in rng.permutation(len(runs))])
    if by_group:
        group = np.array([episode.assignment.group for episode in episodes for _ in episode.steps])
        order = order[np.argsort(rng.permutation(group.max() + 1)[group[order]], kind="stable")]
    return [part.tolist() for part in np.array_split(order, math.ceil(len(order) / size))]


def plan_microbatches(
    rows: Sequence[Row], chosen: Sequence[int], budget: int, ranks: int, packed: bool
) -> list[list[list[int]]]:
    """For each rank, its micro-batches: lists of rows that fit the token budget. A longer row goes alone.

    A row that is a prefix of another goes with that one, at no cost. Ranks get about equal numbers of tokens.
    """
    covered = defaultdict(list)
    for index, cover in zip(chosen, covering([rows[index].inputs for index in chosen]), strict=True):
        covered[chosen[cover]].append(index)
    plan = _plan(rows, [*covered], budget, ranks, packed)
    return [[[index for cover in group for index in covered[cover]] for group in part] for part in plan]


def _plan(rows: Sequence[Row], chosen: list[int], budget: int, ranks: int, packed: bool) -> list[list[list[int]]]:
    if not packed:
        by_length = sorted(chosen, key=lambda index: len(rows[index].inputs))
        return [[*_padded(rows, by_length[rank::ranks], budget)] for rank in range(ranks)]
    order = sorted(chosen, key=lambda index: rows[index].inputs.key())
    inputs = [rows[index].inputs for index in order]
    own = [len(each) - (each.shared_length(inputs[at - 1]) if at else 0) for at, each in enumerate(inputs)]
    owner = ((np.cumsum(own) - np.divide(own, 2)) * ranks // max(1, sum(own))).clip(0, ranks - 1)
    parts = ([(order[at], own[at]) for at in np.flatnonzero(owner == rank)] for rank in range(ranks))
    return [[*_packed(rows, part, budget)] for part in parts]


def _padded(rows: Sequence[Row], by_length: list[int], budget: int) -> Iterator[list[int]]:
    group: list[int] = []
    for index in by_length:
        if group and (len(group) + 1) * len(rows[index].inputs) > budget:
            yield group
            group = []
        group.append(index)
    if group:
        yield group


def _packed(rows: Sequence[Row], order: list[tuple[int, int]], budget: int) -> Iterator[list[int]]:
    """Micro-batches of sorted rows, each given with the number of tokens that the row before it does not have."""
    group: list[int] = []
    tokens = keys = 0
    for index, own in order:
        length = len(rows[index].inputs)
        if group and (tokens + own > budget or keys + length > PATH_SLACK * budget):
            yield group
            group = []
            tokens = 0
            keys = 0
        tokens = tokens + (own if group else length)
        keys += length
        group.append(index)
    if group:
        yield group
