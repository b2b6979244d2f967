"""The paper's offline experiment: how well do regressors predict the steps left, on tasks that they have not seen?"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from sklearn.linear_model import RidgeCV

from t2spo_ray.config import EstimatorConfig
from t2spo_ray.errors import ConfigError, DataError
from t2spo_ray.method.estimator.audit import baselines
from t2spo_ray.method.estimator.encoder import Encoder
from t2spo_ray.method.estimator.features import pre_action_states
from t2spo_ray.method.estimator.history import History, steps_to_success
from t2spo_ray.method.estimator.regressors import Neighbours, Predictor, Regressor, Trees, load_regressor
from t2spo_ray.method.estimator.snapshot import Snapshot
from t2spo_ray.method.estimator.words import WordFeatures
from t2spo_ray.modeling.hub import fetch_encoder
from t2spo_ray.types import Episode, Floats

QUERY_TASKS = 0.25
MAX_QUERIES = 2500

Errors = dict[int, dict[str, list[float]]]
"""Mean absolute error, by support size, by regressor, and for each seed."""


class Ridge:
    """Ridge regression, with the penalty that has the least leave-one-out error on the support."""

    def condition(self, features: Floats, labels: Floats) -> Predictor:
        return RidgeCV(alphas=[10.0**power for power in range(-1, 6)]).fit(features, labels)


def split_by_task(episodes: list[Episode], seed: int) -> tuple[list[Episode], list[Episode]]:
    """The episodes as support and queries that share no task, each in a random order of tasks."""
    tasks = np.random.default_rng(seed).permutation(sorted({episode.assignment.task for episode in episodes}))
    place = {task: at for at, task in enumerate(tasks)}
    held = max(1, round(QUERY_TASKS * len(tasks)))
    ordered = sorted(episodes, key=lambda episode: place[episode.assignment.task])
    queries = [episode for episode in ordered if place[episode.assignment.task] < held]
    return ordered[len(queries) :], queries


def study(successes: list[Episode], config: EstimatorConfig, sizes: Sequence[int], seeds: int) -> Errors:
    """Each regressor's errors. Nothing is trained, so an evaluation's episodes may serve too."""
    successes = [replace(each, assignment=replace(each.assignment, held_out=False)) for each in successes]
    splits = [split_by_task(successes, seed) for seed in range(seeds)]
    most = min(sum(len(episode.steps) for episode in support) for support, _ in splits) if successes else 0
    if max(sizes) > most:
        raise DataError(
            f"the successes leave {most} rows of support once a quarter of the tasks is held out, and {max(sizes)} "
            "were asked for. Lower --sizes, or give more episodes"
        )
    device = "cuda" if config.gpus else "cpu"
    config = config.resolved(for_values=False)
    if config.features == "hidden":
        raise ConfigError("this study has no policy to read hidden states from. Use estimator.features=words")
    features = WordFeatures() if config.features == "words" else Encoder(fetch_encoder(config).folder, device)
    tabpfn = load_regressor(config.model_copy(update={"name": "tabpfn"}), device)
    errors: Errors = {size: defaultdict(list) for size in sizes}
    for support, queries in splits:
        support = _first(support, max(sizes))
        queries = _first(queries, MAX_QUERIES)
        known, asked = (features.rows(pre_action_states(episodes)) for episodes in (support, queries))
        labels = steps_to_success(queries)
        for size in sizes:
            history = History(size).admit(support, known)
            predictions = dict(zip(("constant", "step only"), baselines(history, asked), strict=True))
            for name, regressor in _regressors(size, tabpfn, config).items():
                predictions[name] = Snapshot(history, regressor, config).predict(asked)
            for name, predicted in predictions.items():
                errors[size][name].append(float(np.abs(predicted - labels).mean()))
    return errors


def _regressors(rows: int, tabpfn: Regressor, config: EstimatorConfig) -> dict[str, Regressor]:
    ks = {"8": 8, "16": 16, "M/4": rows // 4, "M/2": rows // 2, "M": rows}
    nearest: dict[str, Regressor] = {f"kNN, k = {name}": Neighbours(max(1, k)) for name, k in ks.items()}
    return nearest | {"ridge": Ridge(), "extra trees": Trees(), config.checkpoint: tabpfn}


def _first(episodes: list[Episode], rows: int) -> list[Episode]:
    """The first episodes that together have this many steps, or all."""
    return episodes[: np.searchsorted(np.cumsum([len(episode.steps) for episode in episodes]), rows) + 1]
