"""One episode of an agent: run it against the endpoint, then turn its calls into steps."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from actors.rollout.agents.hosted import HostedAgent, Hosts
from actors.rollout.agents.remote_session import RemoteSession
from actors.rollout.agents.session import Call, Session
from actors.rollout.env_calls import EnvCrash, EnvHang, EnvThread, NeedsOwnProcess
from actors.rollout.episode import Situation
from actors.rollout.exchanges import conversations
from actors.rollout.policies import ModelPolicy
from actors.rollout.remote import RemotePolicy
from envs import Env, Observation, Outcome, Prompter
from t2spo_ray.config import Config
from t2spo_ray.types import Assignment, CutOff, Ending, Episode, Step

RECENT_STEPS = 8
"""A prompt is stored as what it adds to one of this many earlier ones, since sub-agents take turns."""


class AgentPlayer:
    """Plays episodes in which an agent calls the policy."""

    def __init__(
        self, policy: ModelPolicy | RemotePolicy, hosts: Hosts, prompter: Prompter, config: Config, has_critic: bool
    ) -> None:
        from actors.rollout.agents.server import ChatServer  # a run without agents is spared aiohttp's import

        self._policy = policy
        self._prompter = prompter
        self._config = config
        self._has_critic = has_critic
        self._hosts = hosts
        self._server = ChatServer(config, takes_images=isinstance(policy, RemotePolicy) or bool(policy.chat.processor))

    async def play(self, agent: Env, thread: EnvThread | None, assignment: Assignment) -> Episode:
        """The assignment's episode.

        If the agent raises after a reply, the episode is a failure. If it ran into our step or prompt limit, the
        episode is truncated. If we refused a request for another reason, a failure may be our fault, and is replayed.
        """
        await self._server.start()
        with suppress(NeedsOwnProcess):
            return await self._play(agent, assignment)
        return await self._play(agent, assignment)

    def close(self) -> None:
        """Stop the endpoint and the agents."""
        self._server.close()
        self._hosts.close()

    async def _play(self, agent: Env, assignment: Assignment) -> Episode:
        assert isinstance(agent, HostedAgent)
        kind: Any = RemoteSession if isinstance(self._policy, RemotePolicy) else Session
        session: Session = kind(self._policy, self._config, assignment)
        outcome = Outcome(0.0)
        crash = None
        try:
            with self._server.serving(session) as endpoint:
                outcome = await self._hosts.ask(
                    agent, "run", assignment.task, endpoint, idle_seconds=session.idle_seconds
                )
        except EnvCrash as error:
            if isinstance(error, (EnvHang, NeedsOwnProcess)) and not (error.traceback or session.is_stuck):
                raise
            crash = error
        finally:
            calls = session.end()
        if session.failure:
            raise session.failure
        if session.faults and not outcome.success:
            raise EnvCrash(f"a request that the endpoint refused: {session.faults.popitem()[1]}")
        if not calls:
            raise session.overflow or crash or EnvCrash("an agent that returned without calling the endpoint")
        if outcome.success:
            return self._episode(agent, assignment, calls, outcome, "success")
        # An agent may also shorten its history and go on.
        overflowed = bool(session.overflow and (crash or session.refused_at))
        if session.out_of_steps or overflowed:
            return replace(self._episode(agent, assignment, calls, outcome, "truncated"), overflowed=overflowed)
        episode = self._episode(agent, assignment, calls, outcome, "failure")
        return crash.blamed_on(episode) if crash else episode

    def _episode(
        self, agent: Env, assignment: Assignment, calls: list[Call], outcome: Outcome, ending: Ending
    ) -> Episode:
        situation = Situation(assignment, agent, self._prompter, self._config, (), calls[0].observation)
        steps: list[Step] = []
        for call, following in zip(calls, [*(call.observation for call in calls[1:]), Observation("")], strict=True):
            step = situation.step(call.decision)
            reward = outcome.reward if call is calls[-1] else 0.0
            step = step.changed(admissible=not step.malformed, reward=reward)
            steps.append(step.after(steps[-RECENT_STEPS:]))
            situation = situation.after(call.decision, following)
        episode = Episode(assignment, steps, ending, "", outcome.reward, goal=situation.goal(), info={**outcome.info})
        chats = conversations([call.decision.exchange for call in calls], steps)
        episode = replace(episode, states_success=outcome.success is not None, conversations=chats)
        if ending != "truncated":
            return episode
        final = situation.view()
        return replace(
            episode, final=final, cut_off=CutOff(final.state, steps[-1].whole_prompt) if self._has_critic else None
        )
