"""Step credit from values that are solved on a group's merged transitions, without and with the estimator's prior."""

import numpy as np
from pydantic import Field

from t2spo_ray.method.algorithm import Algorithm, Needs
from t2spo_ray.method.outcome import outcome_advantage, step_rewards
from t2spo_ray.method.transitions import Transitions, mean_among
from t2spo_ray.types import Advantages, Batch, Floats, Prior

ROUNDING = 1e-9
STEEP_GAMMA = 0.9


class Graph(Algorithm):
    """GRPO's advantage, plus the action's value standardized among the steps from its state (arXiv 2609.35082)."""

    class Options(Algorithm.Options):
        weight: float = Field(5.0, ge=0)
        """The weight of the step credit."""
        gamma: float = Field(0.98, ge=0, lt=1)
        """The discount from one step to the next."""
        floor: float = Field(0.1, gt=0)
        """The least deviation that values are divided by, where a success is worth 1."""

    options: Options

    def advantages(self, batch: Batch) -> Advantages:
        graph = Transitions.of(batch.episodes)
        credit, values, action_values = self._credit(graph, step_rewards(batch.episodes, self.config), batch)
        credit = self.options.weight * np.where(np.abs(credit) < ROUNDING, 0.0, credit)
        actions_tried = np.bincount(graph.source, 1 / np.bincount(graph.edge)[graph.edge])[graph.source]
        return Advantages(
            outcome_advantage(batch.episodes, self.config) + credit,
            {"compared_share": float(np.mean(actions_tried > 1.5))},
            credit=credit,
            state_values=values,
            action_values=action_values,
        )

    def _credit(self, graph: Transitions, reward: Floats, batch: Batch) -> tuple[Floats, Floats, Floats]:
        """For each step: its credit before the weight, its state's value, and its action's."""
        gamma = self.options.gamma
        action_values = graph.action_values(reward, gamma, graph.values(reward, gamma))
        values = mean_among(action_values, graph.source)
        return self._scaled(action_values - values, graph), values, action_values

    def _scaled(self, gain: Floats, graph: Transitions) -> Floats:
        """The gains over their root mean square in each state."""
        return gain / np.sqrt(mean_among(gain**2, graph.source)).clip(min=self.options.floor)


class T2SPOGraph(Graph):
    """Graph credit whose values start from the estimator's predictions, and are then what the estimator learns.

    A prediction carries what other tasks and earlier rounds showed. So it gives credit where a group's own graph
    cannot: in a state that was seen once, and in a group that never succeeded.
    """

    needs = Needs(estimator=True, prior=True)

    class Options(Graph.Options):
        strength: float = Field(1.0, gt=0)
        """How many visits to a state its predicted value is worth."""
        prior_gamma: float | None = Field(None, ge=0, lt=1)
        """The discount of the values that have a prior. Unset: 0.9, or `gamma` with `algorithm.feedback=score`."""

    options: Options

    @property
    def prior_gamma(self) -> float:
        """The discount in use. A steep one sharpens credit, but prefers a partial score now to the full one later."""
        if self.options.prior_gamma is not None:
            return self.options.prior_gamma
        return self.options.gamma if self.config.feedback == "score" else STEEP_GAMMA

    def history_labels(self, batch: Batch) -> Floats:
        graph = Transitions.of(batch.episodes)
        prior = batch.estimates.prior
        trusted = prior if prior and prior.trust else None
        return self._values(graph, step_rewards(batch.episodes, self.config), trusted)[graph.source]

    def _credit(self, graph: Transitions, reward: Floats, batch: Batch) -> tuple[Floats, Floats, Floats]:
        plain = super()._credit(graph, reward, batch)
        prior = batch.estimates.prior
        if not (prior and prior.trust):
            return plain
        values = self._values(graph, reward, prior)
        action_values = graph.action_values(reward, self.prior_gamma, values)
        # The baseline has the prior in it, so a step from a state that was seen once is compared with the prediction.
        with_prior = self._scaled(action_values - values[graph.source], graph)
        return (1 - prior.trust) * plain[0] + prior.trust * with_prior, values[graph.source], action_values

    def _values(self, graph: Transitions, reward: Floats, prior: Prior | None) -> Floats:
        if not prior:
            return graph.values(reward, self.prior_gamma)
        # Episodes can reach one state with different deeds, and so with different predictions.
        states = np.r_[graph.source, graph.target]
        predictions = np.r_[prior.before, prior.after]
        predicted = np.bincount(states, predictions) / np.bincount(states).clip(min=1)
        return graph.values(reward, self.prior_gamma, predicted, self.options.strength)
