"""The episode loop: show the policy its situation, make its move, and repeat until the episode ends.

The policy may be a model, a scripted teacher, a person at the keyboard or the log-linear player.
"""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial

from actors.rollout.env_calls import EnvCalls, EnvCrash, EnvThread, blaming_the_prompter
from actors.rollout.exchanges import Exchange, conversations
from actors.rollout.limits import PromptTooLong
from actors.rollout.moves import Move, begin, perform
from actors.rollout.self_play import Opponent
from envs import Env, Observation, Prompter, Turn
from envs.checked import CheckedEnv
from envs.prompter import view_state
from t2spo_ray.config import Config
from t2spo_ray.pictures import with_pictures
from t2spo_ray.prompt import NO_PROMPT, Prompt
from t2spo_ray.types import NO_REPLY, Assignment, CutOff, Episode, Message, Reply, StateView, Step, ToolSchema


@dataclass(frozen=True)
class Decision:
    """A policy's answer to a situation. Only a model's has tokens."""

    move: Move
    message: Message
    """The reply, as the assistant's message in a conversation."""
    prompt: Prompt = NO_PROMPT
    reply: Reply = NO_REPLY
    version: int = 0
    reply_cut: bool = False
    exchange: Exchange | None = None


@dataclass(frozen=True)
class Situation:
    """An episode so far, as a policy gets it."""

    assignment: Assignment
    env: Env
    """Only a teacher may look into it."""
    prompter: Prompter
    config: Config
    tools: Sequence[ToolSchema]
    now: Observation
    past: Sequence[Turn] = ()
    earlier: Sequence[Message] = ()
    """In a conversation, the messages up to the last reply and the results of its tool calls."""

    @cached_property
    def messages(self) -> list[Message]:
        """What a model reads: one message with the latest steps, or the whole conversation, by `env.context`."""
        env = self.config.env
        if self.earlier and self.earlier[-1]["role"] == "tool":
            return [*self.earlier]
        system = [] if env.system is None else [{"role": "system", "content": env.system}]
        if self.now.messages and not self.past:
            return [*(system if self.now.messages[0]["role"] != "system" else ()), *self.now.messages]
        word = self.prompter.prompt if env.context == "window" else self.prompter.message
        with blaming_the_prompter():
            text = word(self.past, self.now)
        return [*(self.earlier or system), with_pictures({"role": "user", "content": text}, self.now.images)]

    def choices(self) -> list[str]:
        """The whole commands that can be chosen."""
        with blaming_the_prompter():
            return self.prompter.choices(self.past, self.now)

    def view(self) -> StateView:
        """What an episode records of this state."""
        with blaming_the_prompter():
            return view_state(self.prompter, self.past, self.now, self.config.estimator.state_fields)

    def goal(self) -> str:
        """The task, in words."""
        with blaming_the_prompter():
            return self.prompter.goal(self.past, self.now)

    def step(self, decision: Decision) -> Step:
        """The record of a decision in this state, before the environment has answered it."""
        with blaming_the_prompter():
            admissible = self.prompter.admits(decision.move.action, self.now)
        return Step(
            observation=self.now.text,
            prompt=decision.prompt,  # type: ignore[arg-type]
            reply=decision.reply,
            text=decision.message["content"],
            action=decision.move.action,
            malformed=decision.move.malformed,
            admissible=admissible,
            version=decision.version,
            reply_cut=decision.reply_cut,
            images=tuple(self.now.images),
            **vars(self.view()),
        )

    def after(self, decision: Decision, now: Observation, results: Sequence[Message] = ()) -> "Situation":
        """The next situation, given what the environment showed and any results of tool calls."""
        past = [*self.past, Turn(self.now.text, decision.move.action, self.now.actions)]
        earlier = () if self.config.env.context == "window" else [*self.messages, decision.message, *results]
        return replace(self, now=replace(now, goal=self.now.goal) if self.now.goal else now, past=past, earlier=earlier)


Policy = Callable[[Situation], Awaitable[Decision]]
"""Whoever chooses the replies."""


@dataclass(frozen=True)
class EnvPlayer:
    """Plays episodes in which an environment answers each reply."""

    policy: Policy
    prompter: Prompter
    calls: EnvCalls
    config: Config
    critic_prompt: Callable[[Situation], Prompt] | None = None
    """With a critic: the prompt from which it reads the value of the state after a cut-off."""

    async def play(self, env: Env, thread: EnvThread | None, assignment: Assignment) -> Episode:
        """The assignment's episode. If the environment raises on an action, that is a failure of the policy's."""
        first, tools = await self.calls.call(begin, env, assignment.task, self.config, thread=thread)
        situation = Situation(assignment, env, self.prompter, self.config, tools, first)
        opponent = Opponent(self.policy, situation, partial(self.calls.call, thread=thread))
        situation = replace(situation, now=(first := await opponent.after(first)))
        steps: list[Step] = []
        exchanges = []
        info = {**first.info}
        overflowed = False
        states_success = first.success is not None
        while not situation.now.done and len(steps) < self.config.env.max_steps:
            try:
                decision = await self.policy(situation)
            except PromptTooLong:
                if not steps:
                    raise
                overflowed = True
                break
            step = situation.step(decision)
            try:
                now, results = await self.calls.call(perform, env, decision.move, thread=thread)
                now = await opponent.after(now)
            except EnvCrash as crash:
                score = sum(step.reward for step in steps)
                so_far = Episode(assignment, [*steps, step], "failure", "", score, goal=situation.goal(), info=info)
                return crash.blamed_on(replace(so_far, states_success=states_success))
            step = step.changed(
                reward=now.reward,
                malformed=step.malformed or now.rejected,
                admissible=not now.rejected and (bool(results) or step.admissible),
                rejected=now.rejected,
            )
            states_success |= now.success is not None
            steps.append(step.after(steps[-1:]))
            exchanges.append(decision.exchange)
            info |= now.info
            situation = situation.after(decision, now, results)
        if isinstance(env, CheckedEnv) and "end_episode" in env.methods:
            await self.calls.call(env.end_episode, thread=thread)

        now = situation.now
        score = sum(step.reward for step in steps)
        episode = Episode(assignment, steps, now.ending, now.text, score, goal=situation.goal(), info=info)
        episode = replace(episode, states_success=states_success, final_images=tuple(now.images))
        episode = replace(episode, conversations=conversations(exchanges, steps))
        return self._cut_off(episode, situation, overflowed) if now.ending == "truncated" else episode

    def _cut_off(self, episode: Episode, situation: Situation, overflowed: bool) -> Episode:
        """The episode with the state in which it was cut off."""
        final = situation.view()
        cut_off = None
        if self.critic_prompt:
            cut_off = CutOff(final.state, episode.steps[-1].whole_prompt)  # stands in for a prompt that is too long
            with suppress(PromptTooLong):
                cut_off = CutOff(final.state, self.critic_prompt(situation))
        return replace(episode, final=final, cut_off=cut_off, overflowed=overflowed)
