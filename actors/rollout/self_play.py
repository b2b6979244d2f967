"""Self-play: the policy also makes the moves of an environment's opponent, which are not trained on."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from actors.rollout.limits import PromptTooLong
from actors.rollout.moves import Move
from envs import Observation
from envs.checked import CheckedEnv
from envs.protocol import HasOpponent
from t2spo_ray.runs.schedule import derive_seed

if TYPE_CHECKING:
    from actors.rollout.episode import Decision, Policy, Situation


class Opponent:
    """The other seat of one episode, with a history of its own. `start` is the episode's first situation."""

    def __init__(self, policy: "Policy", start: "Situation", perform: Callable[[Move], Awaitable[Any]]) -> None:
        own = start.assignment
        # A group's members meet the same opponent, so that its luck is not taken for their skill.
        self._situation = replace(start, assignment=replace(own, seed=derive_seed(own.task, own.round)), tools=())
        self._policy = policy
        self._perform = perform
        self._last: Decision | None = None
        inner = start.env.inner if isinstance(start.env, CheckedEnv) else None
        self._env: HasOpponent | None = inner if hasattr(inner, "opponents_turn") else None

    async def after(self, seen: Observation) -> Observation:
        """What the trained seat sees once the opponent has made any moves that are due."""
        now, reward = seen, seen.reward
        while self._env and self._env.opponents_turn and not now.done:
            earlier = self._situation
            self._situation = earlier.after(self._last, now) if self._last else replace(earlier, now=now)
            try:
                self._last = await self._policy(self._situation)
            except PromptTooLong:
                if not self._last:
                    raise
                return Observation("", reward=reward, done=True, truncated=True)
            now, _ = await self._perform(self._last.move)
            reward += now.reward
        return seen if now is seen else replace(now, reward=reward, rejected=seen.rejected)
