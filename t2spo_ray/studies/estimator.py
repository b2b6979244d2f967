"""The comparison of regressors: how well each predicts an algorithm's labels, on tasks that it has not seen."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from t2spo_ray.config import Config, EstimatorConfig
from t2spo_ray.errors import DataError
from t2spo_ray.method.estimator.audit import baselines
from t2spo_ray.method.estimator.base import Labeller
from t2spo_ray.method.estimator.encoder import Encoder
from t2spo_ray.method.estimator.features import pre_action_states
from t2spo_ray.method.estimator.history import History
from t2spo_ray.method.estimator.regressors import Neighbours, Regressor, Trees, load_regressor
from t2spo_ray.method.estimator.snapshot import Snapshot
from t2spo_ray.method.estimator.words import WordFeatures
from t2spo_ray.method.registry import load_algorithm, resolved
from t2spo_ray.method.transitions import numbered
from t2spo_ray.modeling.hub import fetch_encoder
from t2spo_ray.types import Batch, Episode, Estimates, Floats, by_episode

QUERY_TASKS = 0.25
MAX_QUERIES = 2500

Errors = dict[int, dict[str, list[float]]]
"""Mean absolute error, by support size, by regressor, and for each seed."""


def split_by_task(episodes: list[Episode], seed: int) -> tuple[list[Episode], list[Episode]]:
    """The episodes as support and queries that share no task, each in a random order of tasks."""
    tasks = np.random.default_rng(seed).permutation(sorted({episode.assignment.task for episode in episodes}))
    place = {task: at for at, task in enumerate(tasks)}
    held = max(1, round(QUERY_TASKS * len(tasks)))
    ordered = sorted(episodes, key=lambda episode: place[episode.assignment.task])
    queries = [episode for episode in ordered if place[episode.assignment.task] < held]
    return ordered[len(queries) :], queries


def study(episodes: list[Episode], config: Config, sizes: Sequence[int], seeds: int) -> Errors:
    """Each regressor's errors on the labels of the config's algorithm: steps to success, or returns.

    Nothing is trained, so an evaluation's episodes may serve too.
    """
    settings = resolved(config).estimator
    splits = [split_by_task(episodes, seed) for seed in range(seeds)]
    label = load_algorithm(config.algorithm).history_labels
    device = "cuda" if settings.gpus else "cpu"
    features = WordFeatures() if settings.features == "words" else Encoder(fetch_encoder(settings).folder, device)
    tabpfn = load_regressor(settings.model_copy(update={"name": "tabpfn", "history_rows": max(sizes)}), device)
    errors: Errors = {size: defaultdict(list) for size in sizes}
    for support, queries in splits:
        support, known_labels = _first_labelled(support, label, max(sizes))
        queries, labels = _first_labelled(queries, label, MAX_QUERIES)
        if (rows := np.isfinite(known_labels).sum()) < max(sizes) or not queries:
            raise DataError(
                f"the episodes leave {rows} rows of support once a quarter of the tasks is held out, and {max(sizes)} "
                "were asked for. Lower --sizes, or give more episodes"
            )
        known, asked = (features.rows(pre_action_states(each)) for each in (support, queries))
        for size in sizes:
            history = History(size).admit(support, known, known_labels)
            predictions = dict(zip(("constant", "step only"), baselines(history, asked), strict=True))
            for name, regressor in _regressors(size, tabpfn, settings).items():
                predictions[name] = Snapshot(history, regressor, settings, (-np.inf, np.inf)).predict(asked)
            for name, predicted in predictions.items():
                errors[size][name].append(float(np.nanmean(np.abs(predicted - labels))))
    return errors


def _regressors(rows: int, tabpfn: Regressor, config: EstimatorConfig) -> dict[str, Regressor]:
    ks = {"8": 8, "16": 16, "M/4": rows // 4, "M/2": rows // 2, "M": rows}
    nearest: dict[str, Regressor] = {f"kNN, k = {name}": Neighbours(max(1, k)) for name, k in ks.items()}
    ridge = load_regressor(config.model_copy(update={"name": "ridge"}))
    return nearest | {"ridge": ridge, "extra trees": Trees(), config.checkpoint: tabpfn}


def _first_labelled(episodes: list[Episode], label: Labeller, rows: int) -> tuple[list[Episode], Floats]:
    """The first episodes that together have this many labelled steps, or all that have any; and their labels."""
    groups = numbered((each.assignment.round, each.assignment.task) for each in episodes)
    episodes = [
        replace(each, assignment=replace(each.assignment, group=int(group), held_out=False))
        for each, group in zip(episodes, groups, strict=True)
    ]
    labels = by_episode(label(Batch(episodes, Estimates.none(episodes))), episodes) if episodes else []
    counts = np.array([np.isfinite(each).sum() for each in labels], int)
    kept = np.flatnonzero(counts[: np.searchsorted(counts.cumsum(), rows) + 1])
    return [episodes[at] for at in kept], np.concatenate([[], *(labels[at] for at in kept)])
