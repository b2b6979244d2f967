"""How well a signal tells the steps that shorten the true distance to the goal from those that do not."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from sklearn.metrics import roc_auc_score

from t2spo_ray.config import AlgorithmConfig
from t2spo_ray.errors import DataError
from t2spo_ray.method.gigpo import anchor_advantage
from t2spo_ray.method.outcome import outcome_advantage
from t2spo_ray.studies.intervals import Estimate
from t2spo_ray.types import Episode, Estimates, Flags, Floats

RESAMPLES = 200


@dataclass(frozen=True)
class Steps:
    """Recorded steps, each with its signals and whether it shortened the true distance."""

    signals: dict[str, Floats]
    shortens: Flags
    last: Flags
    group: np.ndarray
    state: np.ndarray
    """Equal for steps of one group that had the same prompt, and so the same policy."""

    @classmethod
    def of(
        cls,
        batches: Iterable[tuple[list[Episode], Estimates]],
        distances: Callable[[Episode], Sequence[float]],
        config: AlgorithmConfig,
    ) -> "Steps":
        """The steps of the batches that had predictions.

        `distances` gives an episode's true distances, the final state's too.
        """
        signals = []
        rows = []
        states: dict[tuple[int, bytes], int] = {}
        groups: dict[tuple[int, int], int] = {}
        for number, (episodes, scores) in enumerate(batches):
            if not scores.mask.any():
                continue
            outcome = outcome_advantage(episodes, config)
            anchor = anchor_advantage(episodes, config)
            signals.append([outcome, anchor, scores.credit, outcome + anchor, outcome + scores.credit])
            for episode in episodes:
                true = distances(episode)
                group = groups.setdefault((number, episode.assignment.group), len(groups))
                for at, step in enumerate(episode.steps):
                    state = states.setdefault((group, step.prompt.tobytes()), len(states))
                    rows.append((true[at + 1] < true[at], at + 1 == len(episode.steps), group, state))
        if not rows:
            raise DataError("no round of these runs has credit. Give a T2SPO run whose history reached its support")
        names = ["outcome", "GiGPO's step advantage", "credit", "outcome + GiGPO's", "outcome + credit"]
        return cls(dict(zip(names, np.hstack(signals), strict=True)), *map(np.array, zip(*rows, strict=True)))

    def auc(self, signal: str, *, inner: bool = False) -> Estimate:
        """The chance that a step which shortens has the higher signal. `inner` leaves out each episode's last step."""
        kept = ~self.last if inner else np.ones_like(self.last)
        labels = self.shortens[kept]
        values = self.signals[signal][kept]
        group = self.group[kept]
        return self._resampled(lambda weight: roc_auc_score(labels, values, sample_weight=weight[group]))

    def auc_within_states(self, signal: str) -> Estimate:
        """The AUC over pairs of steps from one state: only that order moves the policy there."""
        wins, pairs = np.zeros((2, self.group.max() + 1))
        order = np.argsort(self.state, kind="stable")
        for steps in np.split(order, np.flatnonzero(np.diff(self.state[order])) + 1):
            values = self.signals[signal][steps]
            good = self.shortens[steps]
            ahead = np.sign(values[good, None] - values[~good])
            wins[self.group[steps[0]]] += (ahead + 1).sum() / 2
            pairs[self.group[steps[0]]] += ahead.size
        return self._resampled(lambda weight: weight @ wins / max(weight @ pairs, 1))

    def _resampled(self, statistic: Callable[[Floats], float]) -> Estimate:
        """A bootstrap over groups, since the steps of one are not independent."""
        groups = int(self.group.max()) + 1
        weights = np.random.default_rng(0).multinomial(groups, np.full(groups, 1 / groups), RESAMPLES)
        low, high = np.nanquantile([statistic(weight) for weight in weights], [0.025, 0.975])
        return Estimate(float(statistic(np.ones(groups))), float(low), float(high))
