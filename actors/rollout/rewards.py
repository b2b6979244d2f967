"""The rules that turn what an environment said into an episode's rewards and success."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from envs import Outcome
from envs.mix import split_id
from t2spo_ray.config import AlgorithmConfig
from t2spo_ray.method.outcome import episode_returns
from t2spo_ray.types import Episode

ROUNDING = 1e-9
"""Ten rewards of 0.1 reach a threshold of 1."""


def with_costs_of_rejected_steps(group: list[Episode]) -> list[Episode]:
    """The group, in which a step that the environment did not run pays the highest cost of one that it did.

    Else a malformed call would be cheaper than a good one. The reward that ends an episode is no step's cost.
    """
    steps = [step for each in group for step in (each.steps if each.ending == "truncated" else each.steps[:-1])]
    cost = min([0.0, *(step.reward for step in steps if not step.rejected)])
    return [
        each.with_rewards([step.reward + cost * step.rejected for step in each.steps])
        if any(step.rejected for step in each.steps)
        else each
        for each in group
    ]


def with_outcome(episode: Episode, outcome: Outcome) -> Episode:
    """The episode with a judge's outcome in place of its own rewards."""
    rewarded = episode.with_rewards([0.0] * (len(episode.steps) - 1) + [outcome.reward])
    return replace(rewarded.with_success(outcome.success), info={**episode.info, **outcome.info})


def with_threshold(episode: Episode, threshold: float | None) -> Episode:
    """The episode with the success that `env.success_threshold` gives it, if that is set."""
    if threshold is None:
        return episode
    reached = episode.score >= threshold - ROUNDING * abs(threshold)
    return episode.with_success(reached and not (episode.error or episode.fault))


@dataclass
class Feedback:
    """What each environment of a run has said so far. Environments go by their names in a mix.

    One episode cannot show this: many environments mention success, or give a reward, only in a win.
    """

    states_success: dict[str, bool] = field(default_factory=dict)
    gives_rewards: dict[str, bool] = field(default_factory=dict)
    lowest: dict[str, float] = field(default_factory=dict)
    """The lowest score in the latest batch in which an episode was played to its end."""

    def completed(self, episodes: list[Episode], members: Mapping[str, object]) -> list[Episode]:
        """A batch as it is stored, logged and trained on.

        An environment that has given no reward has its success as the reward. An episode with an error or a fault has
        the lowest score of its group; or of its environment, if all in the group have one.
        """
        by_env = defaultdict(list)
        for at, episode in enumerate(episodes):
            by_env[split_id(episode.assignment.task, members)[0]].append(at)
        found: dict[int, Episode] = {}
        for name, places in by_env.items():
            found.update(zip(places, self._completed(name, [episodes[at] for at in places]), strict=True))
        return [found[at] for at in range(len(episodes))]

    def _completed(self, name: str, episodes: list[Episode]) -> list[Episode]:
        states = self.states_success.get(name) or any(each.states_success for each in episodes)
        rewards = self.gives_rewards.get(name) or any(step.reward for each in episodes for step in each.steps)
        self.states_success[name], self.gives_rewards[name] = states, rewards
        episodes = [replace(each, states_success=states) for each in episodes]
        if not rewards:
            episodes = [each.with_score(1.0) if each.success else each for each in episodes]
        sound = [each for each in episodes if not (each.error or each.fault)]
        self.lowest[name] = min((each.score for each in sound), default=self.lowest.get(name, 0.0))
        scored_groups = {each.assignment.group for each in sound}
        played = [each for each in episodes if not each.fault]
        in_group = iter(episode_returns(played, AlgorithmConfig(feedback="score")).tolist())
        found = []
        for each in episodes:
            score = self.lowest[name] if each.fault else next(in_group)
            if each.assignment.group not in scored_groups:
                score = min(score, self.lowest[name])
            found.append(each if score == each.score else each.with_score(score))
        return found
