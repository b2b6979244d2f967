"""One episode of an agent: run it against the endpoint, then turn its calls into steps."""

from dataclasses import replace

from actors.rollout.agents.server import ChatServer
from actors.rollout.agents.session import Call, Session, state_key
from actors.rollout.env_calls import EnvCalls, EnvCrash, EnvHang, EnvThread
from actors.rollout.episode import Situation
from actors.rollout.policies import ModelPolicy
from envs import Env, Observation, Outcome, Prompter
from envs.checked import CheckedAgent
from t2spo_ray.config import Config
from t2spo_ray.types import Assignment, CutOff, Ending, Episode


class AgentPlayer:
    """Plays episodes in which an agent calls the policy."""

    def __init__(
        self, policy: ModelPolicy, prompter: Prompter, calls: EnvCalls, config: Config, has_critic: bool
    ) -> None:
        self._policy = policy
        self._prompter = prompter
        self._calls = calls
        self._config = config
        self._has_critic = has_critic
        self._server = ChatServer(config)

    async def play(self, agent: Env, thread: EnvThread | None, assignment: Assignment) -> Episode:
        """The assignment's episode.

        If the agent raises after a reply, the episode is a failure; or cut off, if a limit of ours refused it a call.
        """
        assert isinstance(agent, CheckedAgent) and thread
        await self._server.start()
        session = Session(self._policy, self._config, assignment)
        outcome = Outcome(0.0, False)
        crash = None
        try:
            with self._server.serving(session) as endpoint:
                running = thread.submit(agent.run, assignment.task, endpoint)
                outcome = await self._calls.watch(running, session.idle_seconds, self._config.rollout.hang_seconds)
        except EnvCrash as error:
            crash = error
        finally:
            calls = session.end()
        if session.failure:
            raise session.failure
        if crash and (isinstance(crash, EnvHang) or not (session.out_of_steps or session.overflow)):
            if not (calls and crash.traceback):
                raise crash
            episode = self._episode(agent, assignment, calls, outcome, "failure")
            steps = [*episode.steps[:-1], replace(episode.steps[-1], malformed=True)]
            return replace(episode, steps=steps, error=crash.traceback)
        if not calls:
            raise session.overflow or EnvCrash("an agent that returned without calling the endpoint")
        overflowed = bool(session.overflow and crash)  # an agent may also shorten its history and go on
        if outcome.success:
            return self._episode(agent, assignment, calls, outcome, "success")
        ending: Ending = "truncated" if session.out_of_steps or overflowed else "failure"
        return replace(self._episode(agent, assignment, calls, outcome, ending), overflowed=overflowed)

    def close(self) -> None:
        """Stop the endpoint."""
        self._server.close()

    def _episode(
        self, agent: Env, assignment: Assignment, calls: list[Call], outcome: Outcome, ending: Ending
    ) -> Episode:
        situation = Situation(assignment, agent, self._prompter, self._config, (), Observation(calls[0].observation))
        steps = []
        for call, following in zip(calls, [*(call.observation for call in calls[1:]), ""], strict=True):
            step = situation.step(call.decision)
            steps.append(replace(step, key=state_key(step.prompt), admissible=not step.malformed))
            situation = situation.after(call.decision, Observation(following))
        steps[-1] = replace(steps[-1], reward=outcome.reward)
        episode = Episode(assignment, steps, ending, "", outcome.reward, goal=situation.goal(), info={**outcome.info})
        if ending != "truncated":
            return episode
        final = replace(situation.view(), key=f"{steps[-1].key} {assignment.member}")
        return replace(
            episode, final=final, cut_off=CutOff(final.state, steps[-1].prompt) if self._has_critic else None
        )
