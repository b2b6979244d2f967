"""The estimator across rounds: it scores a batch with what was known before it, and then learns from it."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import safetensors.numpy

from t2spo_ray.config import CreditConfig, EstimatorConfig
from t2spo_ray.method.algorithm import Algorithm
from t2spo_ray.method.credit import score_episodes
from t2spo_ray.method.estimator.audit import Audit
from t2spo_ray.method.estimator.encoder import Encoder
from t2spo_ray.method.estimator.features import cut_off_states, pre_action_states
from t2spo_ray.method.estimator.history import History, steps_to_success
from t2spo_ray.method.estimator.regressors import load_regressor
from t2spo_ray.method.estimator.snapshot import Snapshot
from t2spo_ray.method.registry import one_for_each_step
from t2spo_ray.modeling.hub import fetch_encoder, loading
from t2spo_ray.types import Batch, Episode, Estimates, Floats


class Memory:
    """The history and its snapshot. The algorithm labels the history; without one, the labels are T2SPO's."""

    def __init__(
        self, config: EstimatorConfig, credit: CreditConfig, device: str = "cpu", algorithm: Algorithm | None = None
    ) -> None:
        self._config, self._credit, self._algorithm = config, credit, algorithm
        self._regressor = load_regressor(config, device)
        self.encoder = Encoder(fetch_encoder(config).folder, config.encoder_cache, device)
        self.history, self._audit = History(config.history_rows), Audit()
        self._snapshot: Snapshot | None = None
        self.report: dict[str, float] = {}
        """About the last batch: the estimator's errors and gate, and the history after it."""

    def score(self, episodes: list[Episode]) -> Estimates:
        """The estimates for a whole batch, which then enters the history for the batches that follow.

        Episodes that have a `cut_off` get PPO's rule there.
        """
        if not episodes:
            return Estimates.none(episodes)
        features, self.report = self.encoder.rows(pre_action_states(episodes)), {}
        estimates = Estimates.none(episodes)
        if snapshot := self.snapshot():
            estimates = replace(estimates, distance=snapshot.predict(features))
        labels = self._labels(episodes, estimates)
        if snapshot:
            known = ~np.isnan(labels)
            self.report |= self._audit.record(self.history, features[known], estimates.distance[known], labels[known])
            estimates = self._with_credit(snapshot, episodes, features, estimates.distance)
        if self.history.admit(episodes, features, labels):
            self._snapshot = None
        self.report |= {"history_rows": len(self.history), "texts_encoded": self.encoder.encoded}
        if len(self.history):
            self.report["history_age"] = float(episodes[0].assignment.round - self.history.features[:, -1].mean())
        return estimates

    def seed(self, episodes: list[Episode]) -> None:
        """Admit episodes to the history without scoring them."""
        features = self.encoder.rows(pre_action_states(episodes))
        self.history.admit(episodes, features, self._labels(episodes, Estimates.none(episodes)))
        self._snapshot = None

    def snapshot(self) -> Snapshot | None:
        """The frozen snapshot of the history, or None while that is too small.

        It is built on the first call, so calling this early takes its cost off the next batch.
        """
        if not self._snapshot and len(self.history) >= self._config.min_support:
            self._snapshot = Snapshot(self.history, self._regressor, self._config)
        return self._snapshot

    def save(self, folder: Path) -> None:
        """Write the history, the audit and the encoder's cache. The next snapshot is a function of these."""
        texts, embeddings = self.encoder.cached()
        arrays: dict[str, np.ndarray] = {"features": self.history.features, "labels": self.history.labels}
        arrays |= {"errors": self._audit.errors, "embeddings": embeddings}
        safetensors.numpy.save_file(arrays, folder / "arrays.safetensors")
        (folder / "texts.json").write_text(json.dumps({"texts": texts, "encoded": self.encoder.encoded}))

    def restore(self, folder: Path | None) -> None:
        """Read what `save` wrote, or with no folder forget everything."""
        self.history, self._audit, self._snapshot = History(self._config.history_rows), Audit(), None
        if folder is None:
            self.encoder.restore([], np.empty(0, np.float32), 0)
            return
        with loading("run.dir", folder):
            arrays = safetensors.numpy.load_file(folder / "arrays.safetensors")
            cache = json.loads((folder / "texts.json").read_bytes())
            self.encoder.restore(cache["texts"], arrays["embeddings"], cache["encoded"])
            newest = slice(-self._config.history_rows, None)
            self.history.features, self.history.labels = arrays["features"][newest], arrays["labels"][newest]
            self._audit.errors = arrays["errors"]

    def _labels(self, episodes: list[Episode], estimates: Estimates) -> Floats:
        if not self._algorithm:
            return steps_to_success(episodes)
        batch = Batch(episodes, estimates)
        return one_for_each_step(self._algorithm.history_labels(batch), batch, "history_labels")

    def _with_credit(
        self, snapshot: Snapshot, episodes: list[Episode], features: Floats, distance: Floats
    ) -> Estimates:
        gate = self._gate(snapshot, episodes, features)
        self.report["gate"] = self._credit.gate * float(np.mean(gate))
        cut = any(episode.cut_off for episode in episodes)
        cut_off_distance = snapshot.predict(self.encoder.rows(cut_off_states(episodes))) if cut else None
        return score_episodes(episodes, distance, self._credit, gate=gate, cut_off_distance=cut_off_distance)

    def _gate(self, snapshot: Snapshot, episodes: list[Episode], features: Floats) -> Floats | float:
        if self._credit.gate_by != "spread":
            return max(0.0, self._audit.skill) if self._credit.gate_by == "skill" else 1.0
        here = snapshot.confidence(features)
        there = np.roll(here, -1)
        there[np.cumsum([len(episode.steps) for episode in episodes]) - 1] = 1
        return np.minimum(here, there)
