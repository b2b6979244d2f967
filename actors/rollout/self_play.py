"""Self-play: the policy also makes the moves of an environment's opponent, which are not trained on."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from actors.rollout.limits import PromptTooLong
from actors.rollout.moves import perform
from envs import Observation
from t2spo_ray.runs.schedule import derive_seed

if TYPE_CHECKING:
    from actors.rollout.episode import Decision, Policy, Situation


class Opponent:
    """The other seat of one episode, with a history of its own.

    `start` is the episode's first situation, and `call` makes a call into its environment.
    """

    def __init__(self, policy: "Policy", start: "Situation", call: Callable[..., Awaitable[Any]]) -> None:
        self._policy = policy
        self._situation = start
        self._call = call
        self._last: Decision | None = None

    async def after(self, seen: Observation) -> Observation:
        """What the trained seat sees once the opponent has made any moves that are due."""
        now, reward = seen, seen.reward
        while now.opponents_turn and not now.done:
            self._situation = self._situation.after(self._last, now) if self._last else self._first(now)
            try:
                self._last = await self._policy(self._situation)
            except PromptTooLong:
                if not self._last:
                    raise
                return Observation("", reward=reward, done=True, truncated=True)
            now, _ = await self._call(perform, self._situation.env, self._last.move)
            reward += now.reward
        return seen if now is seen else replace(now, reward=reward, rejected=seen.rejected)

    def _first(self, now: Observation) -> "Situation":
        """A group's members meet an opponent with one seed, so that its luck is not taken for their skill."""
        own = self._situation.assignment
        return replace(
            self._situation, assignment=replace(own, seed=derive_seed(own.task, own.round)), now=now, tools=()
        )
