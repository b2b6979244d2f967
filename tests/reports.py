"""Run folders for the report's tests: made-up or scripted episodes, stored by the trainer's own memory actor."""

import base64
import gzip
import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from actors.workers.base import Job
from actors.workers.memory import MemoryActor
from t2spo_ray.config.base import Resources
from t2spo_ray.config.loading import load_config
from t2spo_ray.method.registry import load_algorithm
from t2spo_ray.monitoring.metrics import outcome_metrics
from t2spo_ray.monitoring.report import write_report
from t2spo_ray.runs.episode_file import encode_steps, step_table
from t2spo_ray.runs.folder import RunFolder
from t2spo_ray.types import Assignment, Batch, CutOff, StateView, steps_of
from tests.helpers import episode

WORDS = ["red", "green", "blue", "amber", "violet"]
WITHOUT_MODELS = ["estimator.name=knn", "estimator.neighbours=2", "estimator.features=words", "estimator.min_support=8"]


def configured(algorithm, *overrides):
    """The model does not exist, so that no page depends on which tokenizers this machine has downloaded."""
    return load_config("agent", [f"algorithm.name={algorithm}", "model.name=absent/model", *WITHOUT_MODELS, *overrides])


def walk(rng, limit=9):
    """A random walk along a corridor. Each room shows one more of the task's words, and a jump may end in a pit."""
    rooms, actions, ending = [0], [], "truncated"
    while len(actions) < limit and ending == "truncated":
        actions.append(action := rng.choice(["on", "back", "wait", "jump"], p=[0.62, 0.22, 0.12, 0.04]).item())
        rooms.append(max(0, rooms[-1] + {"on": 1, "back": -1}.get(action, 0)))
        ending = "failure" if action == "jump" else "success" if rooms[-1] == len(WORDS) else ending
    return acting(actions, ending, [f"You see {' '.join(WORDS[:room])}." for room in rooms])


def acting(actions, ending, seen, **options):
    """A made-up episode that took these actions. Its observations identify its states."""
    made = episode(len(actions), ending, seen=[*seen], **options)
    steps = [
        replace(step, action=action, text=f"<action>{action}</action>", key=step.observation)
        for step, action in zip(made.steps, actions, strict=True)
    ]
    cut_off = CutOff(steps[-1].state, steps[-1].whole_prompt) if ending == "truncated" else None
    final = StateView(key=made.final_observation if cut_off else "")
    goal = f"find {' '.join(WORDS)}"
    return replace(made, steps=steps, score=float(ending == "success"), goal=goal, cut_off=cut_off, final=final)


def walks(rounds, groups=4, members=4, seed=0):
    """Groups of walks for each round."""
    rng = np.random.default_rng(seed)
    return [[[walk(rng) for _ in range(members)] for _ in range(groups)] for _ in range(rounds)]


def record(location, config, rounds, task="task {round}-{group}".format, **given):
    """Store rounds of groups of episodes as training does. Returns each round's batch and advantages."""
    (run := RunFolder(location)).describe(config, {})
    memory = MemoryActor(Job(config, run), Resources(), None)
    memory.restore(None)
    algorithm, found, estimates = load_algorithm(config.algorithm), [], []

    def credit(*arguments, plain=memory._memory.credit):
        results = plain(*arguments)
        estimates.append(results[1])
        return results

    memory._memory.credit = credit
    for round, groups in enumerate(rounds, 1):
        played = [
            replace(
                each,
                assignment=replace(
                    each.assignment, task=task(round=round, group=group), round=round, group=group, member=member
                ),
                cut_off=each.cut_off if algorithm.needs.critic else None,
            )
            for group, episodes in enumerate(groups)
            for member, each in enumerate(episodes)
        ]
        # What an untrained critic would say.
        readings = {"critic": np.zeros(len(steps_of(played)) + sum(bool(each.cut_off) for each in played))}
        scored, summary = memory.credit(round, played, readings | given)
        run.append_metrics({"round": round} | summary.metrics)
        found.append((Batch(scored.episodes, estimates[-1], readings), scored.advantages))
    return found


def evaluate(location, round, groups):
    """Store groups of episodes as an evaluation does."""
    episodes = [
        replace(each, assignment=Assignment(f"test {group}", round, group, member, 0, 1.0, held_out=True))
        for group, members in enumerate(groups)
        for member, each in enumerate(members)
    ]
    run = RunFolder(location)
    run.store.write(run.episodes("eval", round), encode_steps(step_table(episodes)))
    run.append_metrics({"round": round} | outcome_metrics("eval", episodes))


def data_in(page):
    """The JSON text in a report's file."""
    return gzip.decompress(base64.b64decode(re.search(r'id="data">(.*?)</script>', Path(page).read_text())[1])).decode()


def page_data(*runs, **options):
    """The runs of a report, as its page gets them."""
    return json.loads(data_in(write_report([str(run) for run in runs], **options)))["runs"]
