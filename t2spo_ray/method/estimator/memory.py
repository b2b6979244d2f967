"""The memory behind T2SPO's credit: it predicts the steps from a state to success."""

from dataclasses import replace

import numpy as np

from t2spo_ray.config import CreditConfig, EstimatorConfig
from t2spo_ray.method.algorithm import Algorithm
from t2spo_ray.method.credit import score_episodes
from t2spo_ray.method.estimator.audit import Audit
from t2spo_ray.method.estimator.base import Arrays, BaseMemory
from t2spo_ray.method.estimator.features import cut_off_states, indistinct_share, pre_action_states
from t2spo_ray.method.estimator.history import History, steps_to_success
from t2spo_ray.method.estimator.snapshot import Snapshot
from t2spo_ray.method.registry import one_for_each_step
from t2spo_ray.types import Batch, Episode, Estimates, Floats, episode_lengths


class Memory(BaseMemory):
    """A first-in, first-out history and its snapshot. The labels are the algorithm's, or without one T2SPO's."""

    def __init__(
        self, config: EstimatorConfig, credit: CreditConfig, device: str = "cpu", algorithm: Algorithm | None = None
    ) -> None:
        super().__init__(config, device, for_prior=False)
        self._credit, self._algorithm = credit, algorithm

    def score(self, episodes: list[Episode]) -> Estimates:
        """The estimates for a whole batch, which then enters the history for the batches that follow.

        Episodes that have a `cut_off` get PPO's rule there.
        """
        if not episodes:
            return Estimates.none(episodes)
        features = self._features.rows(pre_action_states(episodes))
        self.report = indistinct_share(episodes, features)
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
        self.report |= {"history_rows": len(self.history)} | (
            {"texts_encoded": self.encoder.encoded} if self.encoder else {}
        )
        if len(self.history):
            self.report["history_age"] = float(episodes[0].assignment.round - self.history.features[:, -1].mean())
        return estimates

    def seed(self, episodes: list[Episode]) -> None:
        features = self._features.rows(pre_action_states(episodes))
        self.history.admit(episodes, features, self._labels(episodes, Estimates.none(episodes)))
        self._snapshot = None

    def snapshot(self) -> Snapshot | None:
        if not self._snapshot and len(self.history) >= self._config.min_support:
            self._snapshot = Snapshot(self.history, self._regressor, self._config)
        return self._snapshot

    def _arrays(self) -> Arrays:
        return {"features": self.history.features, "labels": self.history.labels, "errors": self._audit.errors}

    def _load(self, arrays: Arrays | None) -> None:
        self.history, self._audit = History(self._config.history_rows), Audit()
        if arrays:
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
        cut = any(episode.cut_off for episode in episodes)
        cut_offs = self._features.rows(cut_off_states(episodes)) if cut else None
        gate = self._gate(snapshot, episodes, features, cut_offs)
        self.report["gate"] = self._credit.gate * float(np.mean(gate))
        cut_off_distance = None if cut_offs is None else snapshot.predict(cut_offs)
        return score_episodes(episodes, distance, self._credit, gate=gate, cut_off_distance=cut_off_distance)

    def _gate(
        self, snapshot: Snapshot, episodes: list[Episode], features: Floats, cut_offs: Floats | None
    ) -> Floats | float:
        if self._credit.gate_by != "spread":
            return max(0.0, self._audit.skill) if self._credit.gate_by == "skill" else 1.0
        here = snapshot.confidence(features)
        there, last = np.roll(here, -1), np.cumsum(episode_lengths(episodes)) - 1
        there[last] = 1
        if cut_offs is not None:
            there[last[[bool(episode.cut_off) for episode in episodes]]] = snapshot.confidence(cut_offs)
        return np.minimum(here, there)
