"""Step credit from values that are solved on a group's merged transitions, without and with the estimator's prior."""

from dataclasses import replace

import numpy as np
from pydantic import Field

from t2spo_ray.method.algorithm import Algorithm
from t2spo_ray.method.discounting import Discounted
from t2spo_ray.method.gae import normalized
from t2spo_ray.method.outcome import MIN_DEVIATION, differ, outcome_advantage, small_unit, step_rewards
from t2spo_ray.method.scaling import OnScaledRewards
from t2spo_ray.method.transitions import END, Transitions, mean_among
from t2spo_ray.types import Advantages, Batch, Floats

ROUNDING = 1e-9
OBSERVED = "the action's value in the group"
PREDICTED = "the action's predicted value"
Credit = tuple[dict[str, Floats], Floats, Floats]


class Graph(Algorithm):
    """GRPO's advantage, plus the action's value standardized among the steps from its state (arXiv 2609.35082)."""

    class Options(Algorithm.Options):
        weight: float = Field(5.0, ge=0)
        """The weight of the step credit."""
        gamma: float | None = Field(None, ge=0, le=1)
        """A fixed discount. Unset: one that fades as fewer episodes run out of steps."""
        floor: float = Field(0.1, gt=0)
        """The least deviation that values are divided by, as a share of the spread of the batch's returns."""

    options: Options

    def advantages(self, batch: Batch) -> Advantages:
        graph = Transitions.of(batch.episodes)
        steps = self._steps(batch)
        parts, values, actions = self._credit(batch, graph, steps)
        credit = self.options.weight * np.sum([*parts.values()], axis=0)
        outcome = outcome_advantage(batch.episodes, self.config)
        actions_tried = np.bincount(graph.source, 1 / np.bincount(graph.edge)[graph.edge])[graph.source]
        return Advantages(
            outcome + credit,
            {"compared_share": float(np.mean(actions_tried > 1.5)), "gamma": steps.gamma.min()},
            credit=credit,
            state_values=values,
            action_values=actions,
            terms={"the outcome": outcome} | {name: self.options.weight * part for name, part in parts.items()},
        )

    def _steps(self, batch: Batch) -> Discounted:
        return Discounted.of(batch.episodes, step_rewards(batch.episodes, self.config), self.options.gamma)

    def _credit(self, batch: Batch, graph: Transitions, steps: Discounted) -> Credit:
        """For each step: the parts of its credit before the weight, its state's value, and its action's."""
        actions = action_values(graph, steps)
        values = mean_among(actions, graph.source)
        every = np.concatenate([steps.returns, actions])
        if not differ(every):
            return {OBSERVED: np.zeros(len(values))}, values, actions
        spread = np.ptp(every)
        gain = np.where(np.abs(actions - values) < ROUNDING * spread, 0.0, actions - values)
        deviation = np.sqrt(mean_among(gain**2, graph.source))
        least = max(self.options.floor * spread, MIN_DEVIATION * small_unit(steps.returns))
        return {OBSERVED: gain / deviation.clip(min=least)}, values, actions


class T2SPOGraph(OnScaledRewards, Graph):
    """Graph credit whose values start from the estimator's predictions, and are then what the estimator learns.

    A prediction carries what other tasks and earlier rounds showed. So it gives credit where a group's own graph
    cannot: in a state that was seen once, and in a group that never succeeded.
    """

    class Options(Graph.Options):
        weight: float = Field(3.0, ge=0)
        """The weight of the step credit."""
        strength: float = Field(0.25, ge=0)
        """How many visits to a state its predicted value is worth. That is what `t2spo-gae`'s lambda gives it."""

    options: Options

    def advantages(self, batch: Batch) -> Advantages:
        found = super().advantages(batch)
        self.remember(batch.episodes)
        return found

    def history_labels(self, batch: Batch) -> Floats:
        steps = self._steps(batch)
        graph = Transitions.of(batch.episodes)
        if prior := batch.estimates.prior:
            return action_values(graph, steps, prior.before, self.options.strength)
        return action_values(graph, steps)

    def _steps(self, batch: Batch) -> Discounted:
        return self.scaled(batch.episodes, self.options.gamma)

    def _credit(self, batch: Batch, graph: Transitions, steps: Discounted) -> Credit:
        plain = super()._credit(batch, graph, Graph._steps(self, batch))
        prior = batch.estimates.prior
        if not (prior and prior.trust):
            return plain
        predicted = mean_among(prior.before, graph.source)
        actions = action_values(graph, steps, predicted, self.options.strength)
        gain = normalized(actions - predicted, steps)
        return {OBSERVED: (1 - prior.trust) * plain[0][OBSERVED], PREDICTED: prior.trust * gain}, predicted, actions


def action_values(graph: Transitions, steps: Discounted, prior: Floats | float = 0.0, strength: float = 0.0) -> Floats:
    """Each step's action value, with a `prior` by step. Every path reaches `END`, so no discount is needed."""
    ended = replace(graph, target=np.where(steps.goes_on, graph.target, END))
    by_state = np.bincount(graph.source, prior / np.bincount(graph.source)[graph.source], ended.states)
    values = ended.values(steps.rewards, steps.gamma, by_state.astype(float), strength)
    return ended.action_values(steps.rewards, steps.gamma, values)
