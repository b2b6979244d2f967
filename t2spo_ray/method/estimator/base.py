"""What the estimators share: the features, the history and its snapshot, and the files of a checkpoint."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import numpy as np
import safetensors.numpy

from t2spo_ray.config import EstimatorConfig
from t2spo_ray.errors import DataError
from t2spo_ray.method.algorithm import one_for_each_step
from t2spo_ray.method.estimator.encoder import Encoder
from t2spo_ray.method.estimator.features import COUNTERS, Features, pre_action_states
from t2spo_ray.method.estimator.history import History
from t2spo_ray.method.estimator.regressors import load_regressor
from t2spo_ray.method.estimator.snapshot import Snapshot
from t2spo_ray.method.estimator.words import BAG, PHRASES, PHRASES_WIDTH, WordFeatures
from t2spo_ray.modeling.hub import fetch_encoder, loading
from t2spo_ray.types import Batch, Episode, Estimates, Floats, Metrics

FORMAT = 2

Arrays = dict[str, np.ndarray]
Labeller = Callable[[Batch], Floats]
"""An algorithm's `history_labels`."""


class Estimator(ABC):
    """A history and its frozen snapshot. It scores a batch with what was known before, and then learns from it."""

    def __init__(self, config: EstimatorConfig, labeller: Labeller, device: str = "cpu") -> None:
        self._config = config
        self._labeller = labeller
        self._regressor = load_regressor(config, device)
        self.encoder = Encoder(fetch_encoder(config).folder, device) if config.features == "encoder" else None
        self._features: Features = self.encoder or WordFeatures()
        self._snapshot: Snapshot | None = None
        self.history = History(config.capacity)
        self.record: Arrays = {}
        """How well its predictions have held so far. Like the history, it is replaced and never changed."""
        self.metrics: Metrics = {}
        """Those of the last batch, which are logged under `estimator/`."""

    @abstractmethod
    def score(self, episodes: list[Episode], hidden: Floats | None = None) -> Estimates:
        """The estimates for a whole batch, which then enters the history. `hidden` has a vector for each step."""

    @abstractmethod
    def _bounds(self) -> tuple[float, float] | None:
        """The lowest and the highest prediction, or None if the history's labels teach nothing."""

    def seed(self, episodes: list[Episode], hidden: Floats | None = None) -> None:
        """Admit episodes to the history without scoring them."""
        self._admit(episodes, self._rows(episodes, hidden), self._labels(episodes, Estimates.none(episodes)))

    def snapshot(self) -> Snapshot | None:
        """The frozen snapshot of the history, or None while that is too small. It is built on the first call."""
        if not self._snapshot and len(self.history) >= self._config.min_support and (bounds := self._bounds()):
            self._snapshot = Snapshot(self.history, self._regressor, self._config, bounds)
        return self._snapshot

    def reset_to(self, history: History, record: Arrays) -> None:
        """Take this history and record, which are all that later batches depend on."""
        self.history = history
        self.record = record
        self._snapshot = None

    def save(self, folder: Path) -> None:
        """Write the state and the encoder's cache. The next snapshot is a function of these."""
        history = self.history
        arrays = {"features": history.features, "labels": history.labels, "groups": history.groups, **self.record}
        arrays["format"] = np.array([FORMAT])
        if self.encoder:
            texts, arrays["embeddings"] = self.encoder.cached()
            (folder / "texts.json").write_text(json.dumps({"texts": texts, "encoded": self.encoder.encoded}))
        arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
        safetensors.numpy.save_file(arrays, folder / "arrays.safetensors")

    def restore(self, folder: Path, *, scaled: bool = False) -> None:
        """Read what `save` wrote, in any release. With `scaled`, labels are on the scale of `scaled_rewards`."""
        with loading("run.dir", folder):
            arrays = safetensors.numpy.load_file(folder / "arrays.safetensors")
            if self.encoder:
                cache = json.loads((folder / "texts.json").read_bytes())
                self.encoder.restore(cache["texts"], arrays.pop("embeddings"), cache["encoded"])
            features = arrays.pop("features")
            labels = arrays.pop("labels")
        groups = arrays.pop("groups", np.arange(len(labels)))
        if "weights" in arrays:  # an earlier format of values, whose rows had no counters
            features = np.pad(features, ((0, 0), (0, COUNTERS)))
            arrays = {}
        history = History(self._config.capacity, features, labels, groups)
        if arrays.pop("format", None) is None and len(history):
            # Format 1 has no phrases, and labels in the rewards' own scale.
            extremes = arrays.pop("extremes", labels)
            if scaled:
                history = replace(history, labels=(labels - extremes.min()) / (np.ptp(extremes) or 1))
                arrays = {}
            if not self.encoder and features.shape[1] >= BAG.stop + COUNTERS:
                history = history.with_zeros(BAG.stop, PHRASES_WIDTH)
        self.reset_to(history.trimmed(), arrays)

    def _rows(self, episodes: list[Episode], hidden: Floats | None) -> Floats:
        """A row of features for each step. A group is one call, since its episodes share many texts."""
        groups = groupby(episodes, lambda episode: episode.assignment.group)
        rows = np.concatenate([self._features.rows(pre_action_states([*group])) for _, group in groups])
        if hidden is not None:
            rows = np.hstack([rows[:, :-COUNTERS], hidden, rows[:, -COUNTERS:]], dtype=rows.dtype)
        width = rows.shape[1]
        stored = self.history.features.shape[1]
        if len(self.history) and stored != width:
            # Seed episodes have no hidden states, and earlier releases stored no bag either.
            if stored > min(width, PHRASES.stop + COUNTERS):
                raise DataError(f"the history's rows have {stored} columns, and these {width}. Give the same features")
            self.reset_to(self.history.with_zeros(-COUNTERS, width - stored), self.record)
        return rows

    def _labels(self, episodes: list[Episode], estimates: Estimates) -> Floats:
        batch = Batch(episodes, estimates)
        return one_for_each_step(self._labeller(batch), batch, "history_labels")

    def _admit(self, episodes: list[Episode], rows: Floats, labels: Floats) -> None:
        history = self.history.admit(episodes, rows, labels)
        if history is not self.history:
            self.reset_to(history, self.record)
        self.metrics["history_rows"] = len(history)
        if self.encoder:
            self.metrics["texts_encoded"] = self.encoder.encoded
        if len(history):
            self.metrics["history_age"] = float(episodes[0].assignment.round - history.features[:, -1].mean())
