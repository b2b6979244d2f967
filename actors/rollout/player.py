"""One episode in an environment: prompt, sample, act, until it ends."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from actors.rollout.contexts import Context, new_context
from actors.rollout.engines import Engine, Request
from actors.rollout.env_calls import EnvCalls, EnvThread, blaming_the_prompter
from actors.rollout.limits import PromptTooLong, require_choices, require_prompt_fits, require_reply_fits
from actors.rollout.moves import Move, begin, perform, reply_format, write_command
from envs import Env, Observation, Prompter, Turn
from envs.checked import CheckedEnv
from envs.prompter import view_state
from t2spo_ray.config import Config
from t2spo_ray.modeling.chat import Chat
from t2spo_ray.modeling.messages import MessageEncoder
from t2spo_ray.runs.schedule import derive_seed
from t2spo_ray.types import Assignment, CutOff, Episode, Metrics, StateView, Step, Tokens, ToolSchema


@dataclass(frozen=True)
class Sampling:
    """What a worker's episodes share."""

    engine: Engine
    chat: Chat
    encoder: MessageEncoder
    prompter: Prompter
    calls: EnvCalls
    config: Config
    needs_critic: bool
    count_step: Callable[[], None]
    new_steps: list[Step] = field(default_factory=list)
    """The steps that wait for the early reference pass."""

    def share(self, assignment: Assignment, steps: Sequence[Step]) -> None:
        """Offer steps to the early reference pass, if there is one and they will be trained on."""
        if self.config.overlaps_reference and not assignment.held_out:
            self.new_steps.extend(steps)

    def view(self, past: Sequence[Turn], now: Observation) -> StateView:
        """What an episode records of a state."""
        with blaming_the_prompter():
            return view_state(self.prompter, past, now, self.config.estimator.state_fields)

    def goal(self, first: str) -> str:
        """The task in words, from an episode's first observation."""
        with blaming_the_prompter():
            return self.prompter.task(first)


class EnvPlayer:
    """Plays episodes in which the environment answers each reply."""

    def __init__(self, sampling: Sampling) -> None:
        self._sampling, self._config = sampling, sampling.config
        self._format = reply_format(sampling.chat, sampling.prompter, sampling.config)

    async def play(self, env: Env, thread: EnvThread | None, assignment: Assignment, version: int) -> Episode:
        """An episode, with the engine's weights of this version."""
        sampling, config = self._sampling, self._config
        steps: list[Step] = []
        past: list[Turn] = []
        now, tools = await sampling.calls.call(begin, env, assignment.task, config, thread=thread)
        context, overflowed = new_context(sampling.prompter, config.env), False
        info: Metrics = {**now.info}
        while not now.done and len(steps) < config.env.max_steps:
            try:
                prompt = self._prompt(assignment, context, past, now, tools)
            except PromptTooLong:
                if overflowed := bool(steps):
                    break
                raise
            step, move = await self._act(assignment, prompt, past, now, tools, version)
            sampling.share(assignment, [step])
            past.append(Turn(now.text, step.action, now.actions))
            now, results, bad = await sampling.calls.call(perform, env, move, thread=thread)
            context.record({"role": "assistant", "content": step.text, "ids": step.reply.ids}, results)
            admissible = not bad if results else step.admissible
            steps.append(replace(step, reward=now.reward, malformed=step.malformed or bad, admissible=admissible))
            info |= now.info
            sampling.count_step()
        if isinstance(env, CheckedEnv) and env.wants_notice:
            await sampling.calls.call(env.end_episode, thread=thread)

        cut, cut_off = now.ending == "truncated", None
        final = sampling.view(past, now) if cut else StateView()
        if cut and sampling.needs_critic:
            cut_off = CutOff(final.state, steps[-1].prompt)  # if the critic cannot read the state, the last stands in
            with suppress(PromptTooLong):
                cut_off = CutOff(final.state, self._prompt(assignment, context, past, now, tools))
        score, goal = sum(step.reward for step in steps), sampling.goal(steps[0].observation)
        return Episode(assignment, steps, now.ending, now.text, score, "", cut_off, goal, final, overflowed, info=info)

    def _prompt(
        self, assignment: Assignment, context: Context, past: list[Turn], now: Observation, tools: list[ToolSchema]
    ) -> Tokens:
        with blaming_the_prompter():
            messages = context.messages(past, now)
        require_prompt_fits(
            len(prompt := self._sampling.encoder.encode(messages, tools)), assignment.task, self._config
        )
        return prompt

    async def _act(
        self,
        assignment: Assignment,
        prompt: Tokens,
        past: list[Turn],
        now: Observation,
        tools: list[ToolSchema],
        version: int,
    ) -> tuple[Step, Move]:
        config, chat, prompter = self._config, self._sampling.chat, self._sampling.prompter
        view = self._sampling.view(past, now)
        with blaming_the_prompter():
            choices = prompter.choices(past, now) if config.rollout.constrained else []
        commands = {chat.encode_reply(write_command(action, config)): action for action in choices}
        if config.rollout.constrained:
            require_choices(choices, assignment.task, "rollout.constrained=false")
            require_reply_fits(max(map(len, commands)), config)

        request = Request(prompt, assignment.temperature, derive_seed(assignment.seed, len(past)), [*commands] or None)
        reply = await self._sampling.engine.generate(request)
        text = chat.decode(reply.ids)
        with blaming_the_prompter():
            move = Move(commands[tuple(reply.ids)]) if commands else self._format.read(text, tools)
            admissible = prompter.admits(move.action, now)
        step = Step(
            observation=now.text,
            prompt=prompt,
            reply=reply,
            text=text,
            action=move.action,
            malformed=move.malformed,
            admissible=admissible,
            version=version,
            **vars(view),
        )
        return step, move
