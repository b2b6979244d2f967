"""One episode of an agent: run it against the endpoint, then turn its calls into steps."""

from dataclasses import replace

from actors.rollout.agents.server import ChatServer
from actors.rollout.agents.session import Call, Session, state_key
from actors.rollout.env_calls import EnvCrash, EnvHang, EnvThread
from actors.rollout.player import Sampling
from envs import Env, Observation, Outcome, Turn
from envs.checked import CheckedAgent
from t2spo_ray.modeling.tool_calls import ToolCallParser
from t2spo_ray.types import Assignment, CutOff, Episode, Step


class AgentPlayer:
    """Plays episodes in which an agent calls the policy."""

    def __init__(self, sampling: Sampling) -> None:
        self._sampling, self._parser = sampling, ToolCallParser(sampling.chat)
        self._server = ChatServer(sampling.config)

    async def play(self, agent: Env, thread: EnvThread | None, assignment: Assignment, version: int) -> Episode:
        """An episode, with the engine's weights of this version.

        An agent that raises is at fault, unless a limit of ours refused it a call. Then the episode is cut off.
        """
        assert isinstance(agent, CheckedAgent) and thread
        await self._server.start()
        session, hang_seconds = (
            Session(self._sampling, self._parser, assignment),
            self._sampling.config.rollout.hang_seconds,
        )
        outcome, crash = Outcome(0.0, False), None
        try:
            with self._server.serving(session) as endpoint:
                running = thread.submit(agent.run, assignment.task, endpoint)
                outcome = await self._sampling.calls.watch(running, session.idle_seconds, hang_seconds)
        except EnvCrash as error:
            crash = error
        finally:
            calls = session.end()
        if session.failure:
            raise session.failure
        if crash and (isinstance(crash, EnvHang) or not (session.out_of_steps or session.overflow)):
            raise crash
        if not calls:
            raise session.overflow or EnvCrash("an agent that returned without calling the endpoint")
        overflowed = bool(session.overflow and crash)  # an agent may also shorten its history and go on
        episode = self._episode(assignment, calls, outcome, version)
        self._sampling.share(assignment, episode.steps)  # all at once, as calls that continue each other are one pass
        return (
            self._cut_off(episode, overflowed)
            if (session.out_of_steps or overflowed) and not outcome.success
            else episode
        )

    def close(self) -> None:
        """Stop the endpoint."""
        self._server.close()

    def _episode(self, assignment: Assignment, calls: list[Call], outcome: Outcome, version: int) -> Episode:
        steps: list[Step] = []
        past: list[Turn] = []
        for call in calls:
            view = replace(self._sampling.view(past, Observation(call.observation)), key=state_key(call.prompt))
            past.append(Turn(call.observation, call.move.action))
            steps.append(
                Step(
                    observation=call.observation,
                    prompt=call.prompt,
                    reply=call.reply,
                    text=self._sampling.chat.decode(call.reply.ids),
                    action=call.move.action,
                    malformed=call.move.malformed,
                    admissible=not call.move.malformed,
                    version=version,
                    reward=outcome.reward if call is calls[-1] else 0.0,
                    **vars(view),
                )
            )
        goal, info = self._sampling.goal(steps[0].observation), {**outcome.info}
        return Episode(
            assignment, steps, "success" if outcome.success else "failure", "", outcome.reward, goal=goal, info=info
        )

    def _cut_off(self, episode: Episode, overflowed: bool) -> Episode:
        final = self._sampling.view([Turn(step.observation, step.action) for step in episode.steps], Observation(""))
        final = replace(final, key=f"{episode.steps[-1].key} {episode.assignment.member}")
        cut_off = CutOff(final.state, episode.steps[-1].prompt) if self._sampling.needs_critic else None
        return replace(episode, ending="truncated", final=final, cut_off=cut_off, overflowed=overflowed)
