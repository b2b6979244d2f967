"""Finds training episodes that begin with a held-out task's prompt, which the ids of a user's tasks cannot show."""

import hashlib
import logging
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace

from envs.mix import split_id
from envs.task_files import tell_tasks_apart
from t2spo_ray.config import EnvConfig
from t2spo_ray.errors import ConfigError
from t2spo_ray.text import loggable
from t2spo_ray.types import Episode

logger = logging.getLogger(__name__)


def first_prompts(episodes: list[Episode], members: Mapping[str, EnvConfig]) -> dict[str, str]:
    """By task, the hash of its first prompt: for the user's environments in which that tells the tasks apart."""
    by_env: dict[str, dict[str, str]] = defaultdict(dict)
    for episode in episodes:
        name, _ = split_id(episode.assignment.task, members)
        if episode.steps and members[name].is_users:
            digest = hashlib.blake2b(episode.steps[0].whole_prompt.key(), digest_size=8)
            by_env[name][episode.assignment.task] = digest.hexdigest()
    apart = (own for own in by_env.values() if len(own) == 1 or tell_tasks_apart(own.values()))
    return {task: prompt for own in apart for task, prompt in own.items()}


def without_overlap(
    episodes: list[Episode], held_out: Mapping[str, str], members: Mapping[str, EnvConfig]
) -> list[Episode]:
    """A training batch, in which the episodes that begin as a held-out task does are set aside.

    `held_out` has the `first_prompts` of an evaluation. One task alone cannot show that prompts tell tasks apart.
    """
    sizes = Counter(split_id(task, members)[0] for task in held_out)
    tasks = {prompt: task for task, prompt in held_out.items() if sizes[split_id(task, members)[0]] > 1}
    prompts = first_prompts(episodes, members) if tasks else {}
    found = []
    for episode in episodes:
        if twin := tasks.get(prompts.get(episode.assignment.task, "")):
            fault = f"the splits overlap: {episode.assignment.task} has the same prompt as the held-out {twin}"
            logger.warning("an episode is set aside, as %s", loggable(fault))
            episode = replace(episode, steps=[], ending="truncated", cut_off=None, error="", fault=fault)
        found.append(episode)
    if all(episode.fault for episode in found):
        raise ConfigError(f"{found[0].fault}. Nothing of the round is left to train on. Give each split its own tasks")
    return found
