"""The memory behind `t2spo-graph`: it predicts state values, and measures how far they can be trusted."""

from dataclasses import replace

import numpy as np

from t2spo_ray.config import EstimatorConfig
from t2spo_ray.errors import ModelError
from t2spo_ray.method.algorithm import Algorithm
from t2spo_ray.method.estimator.base import Arrays, Estimator
from t2spo_ray.method.estimator.features import COUNTERS, final_states, indistinct_share, pre_action_states
from t2spo_ray.method.estimator.snapshot import Snapshot
from t2spo_ray.method.estimator.trust import Trust
from t2spo_ray.method.estimator.value_history import ValueHistory
from t2spo_ray.method.outcome import next_values
from t2spo_ray.method.transitions import Transitions, mean_among, numbered
from t2spo_ray.types import Episode, Estimates, Floats, Prior, episode_lengths


class PriorEstimator(Estimator):
    """A history of the values that the algorithm solved for, in successes and failures alike, and its snapshot.

    Its rows have no counters, so that a loop cannot look like progress, and equal states share a row.
    """

    _admitted: int

    def __init__(self, config: EstimatorConfig, algorithm: Algorithm, device: str = "cpu") -> None:
        super().__init__(config, algorithm.history_labels, device, for_prior=True)
        self._algorithm = algorithm

    def score(self, episodes: list[Episode]) -> Estimates:
        estimates = Estimates.none(episodes)
        rows = self._features.rows(pre_action_states(episodes))
        self.metrics = indistinct_share(episodes, rows)
        if snapshot := self.snapshot():
            before, after = self._predict(snapshot, episodes, rows)
            # Labels that were solved with these predictions would agree with them, right or wrong.
            unaided = self._labels(episodes, estimates)
            self._trust.record(episodes, before, unaided)
            if self._algorithm.config.feedback == "score":
                before, after = _at_each_groups_level(episodes, before, after, unaided)
            estimates = replace(estimates, prior=Prior(before, after, self._trust.level))
        self._admit(episodes, rows, estimates)
        self.metrics |= self._trust.report() | {"history_rows": len(self.history.labels)}
        return estimates

    def seed(self, episodes: list[Episode]) -> None:
        self._admit(episodes, self._features.rows(pre_action_states(episodes)), Estimates.none(episodes))

    def snapshot(self) -> Snapshot | None:
        labels = self.history.labels
        if not self._snapshot and self._admitted >= self._config.min_support and np.ptp(labels) > 1e-9:
            self._snapshot = Snapshot(self.history, self._regressor, self._config, (labels.min(), labels.max()))
        return self._snapshot

    def _predict(self, snapshot: Snapshot, episodes: list[Episode], rows: Floats) -> tuple[Floats, Floats]:
        """The predicted values of the states before and after each step."""
        finals = final_states(episodes)
        asked = np.concatenate([rows, self._features.rows(finals)]) if finals else rows
        predicted = snapshot.predict(asked[:, :-COUNTERS])
        if not np.isfinite(predicted).all():
            raise ModelError(
                "estimator.checkpoint predicted values that are not finite. Check the file, or use estimator.name=knn"
            )
        before, cut_off = np.split(predicted, [len(rows)])
        return before, next_values(before, episodes, cut_off)

    def _admit(self, episodes: list[Episode], rows: Floats, estimates: Estimates) -> None:
        if any(episode.assignment.held_out for episode in episodes):
            raise ValueError("evaluation episodes may not enter the history")
        labels = self._labels(episodes, estimates)
        _, first_visits = np.unique(Transitions.of(episodes).source, return_index=True)
        kept = first_visits[~np.isnan(labels[first_visits])]
        if len(kept):
            self.history.admit(rows[kept, :-COUNTERS], labels[kept], self._config.history_rows)
            self._admitted = self._admitted + len(kept)
            self._snapshot = None

    def state(self) -> Arrays:
        return vars(self.history) | {"correlations": self._trust.correlations, "admitted": np.array([self._admitted])}

    def load_state(self, arrays: Arrays | None) -> None:
        self.history = ValueHistory()
        self._trust = Trust()
        self._admitted = 0
        self._snapshot = None
        if arrays:
            self.history = ValueHistory(arrays["features"], arrays["labels"], arrays["weights"])
            self._trust.correlations = arrays["correlations"]
            self._admitted = int(arrays["admitted"][0])


def _at_each_groups_level(
    episodes: list[Episode], before: Floats, after: Floats, values: Floats
) -> tuple[Floats, Floats]:
    """The predictions, shifted in each group so that their mean is that of the values solved without them.

    Predictions lag behind a policy that improves. An action that ends the episode has its real reward, and any other
    has a value that leans on them, so with partial scores low predictions would teach the policy to stop early.
    """
    lengths = episode_lengths(episodes)
    group = numbered(np.repeat([episode.assignment.group for episode in episodes], lengths).tolist())
    shift = mean_among(np.nan_to_num(values - before), group)
    goes_on = np.ones(len(shift), bool)
    goes_on[np.cumsum(lengths) - 1] = [episode.ending == "truncated" for episode in episodes]
    return before + shift, after + shift * goes_on
