"""The policies that an episode can be played by: the model, and scripts that name their action."""

import asyncio

from actors.rollout.engines import Engine, Request
from actors.rollout.env_calls import blaming_the_prompter
from actors.rollout.episode import Decision, Situation
from actors.rollout.exchanges import Exchange
from actors.rollout.limits import require_choices, require_prompt_fits, require_reply_fits
from actors.rollout.moves import Move, write_command
from actors.rollout.stopwatch import Stopwatch
from t2spo_ray.config import Config
from t2spo_ray.modeling.chat import Chat
from t2spo_ray.modeling.grammar import GrammarCompiler
from t2spo_ray.modeling.messages import MessageEncoder
from t2spo_ray.modeling.replies import parse_reply
from t2spo_ray.modeling.tool_calls import ParsedReply, ToolCallParser, calling
from t2spo_ray.prompt import Prompt
from t2spo_ray.runs.schedule import derive_seed
from t2spo_ray.types import Reply, ToolCall


class ModelPolicy:
    """The language model as a `Policy`. Its weights can change between two replies, and never within one."""

    def __init__(self, engine: Engine, chat: Chat, config: Config) -> None:
        self.chat = chat
        self.encoder = MessageEncoder(chat)
        self.parser = ToolCallParser(chat)
        self.grammars = GrammarCompiler(chat)
        self.replies = 0
        """How many it has sampled, which shows that play goes on."""
        self.sampling = Stopwatch()
        self._engine = engine
        self._config = config
        self._version = 0
        self._idle = asyncio.Event()
        self._open = asyncio.Event()
        self._open.set()

    async def __call__(self, situation: Situation) -> Decision:
        assignment = situation.assignment
        prompt = self.prompt(situation)
        commands = self._commands(situation) if self._config.rollout.constrained else {}
        seed = derive_seed(assignment.seed, len(situation.past))
        reply, version = await self.generate(Request(prompt, assignment.temperature, seed, [*commands] or None))
        text = self.chat.decode(reply.ids)
        is_cut = reply.ids[-1] not in self.chat.stop_ids
        has_tools = situation.config.env.reply == "tools"
        parsed = self.parser.parse(text, situation.tools, is_cut=is_cut) if has_tools else ParsedReply(text)
        opened = self.chat.opens_reasoning
        move = Move(commands[tuple(reply.ids)]) if commands else read_move(text, parsed, situation, opened=opened)
        message = {"role": "assistant", "content": text, "ids": reply.ids}
        return Decision(
            move, message, prompt, reply, version, is_cut, Exchange(situation.messages, situation.tools, parsed)
        )

    def prompt(self, situation: Situation) -> Prompt:
        """What the model reads in a situation."""
        prompt = self.encoder.encode(situation.messages, situation.tools)
        require_prompt_fits(len(prompt), situation.assignment.task, self._config)
        return prompt

    async def generate(self, request: Request) -> tuple[Reply, int]:
        """A reply, and the version of the weights that sampled it."""
        while not self._open.is_set():
            await self._open.wait()
        try:
            with self.sampling:
                return await self._engine.generate(request), self._version
        finally:
            self.replies += 1
            if not self.sampling.inside:
                self._idle.set()

    async def pause(self) -> None:
        """Hold new requests back, and wait for those in progress."""
        self._open.clear()
        while self.sampling.inside:
            self._idle.clear()
            await self._idle.wait()

    def resume(self, version: int) -> None:
        """Take requests again, now that the engine has the weights of this version."""
        self._version = version
        self._open.set()

    def _commands(self, situation: Situation) -> dict[tuple[int, ...], str]:
        """The commands that a constrained reply can give, by its token ids."""
        choices = require_choices(situation.choices(), situation.assignment.task, "rollout.constrained=false")
        commands = {self.chat.encode_reply(write_command(choice, situation.config)): choice for choice in choices}
        require_reply_fits(max(map(len, commands)), self._config)
        return commands


def read_move(text: str, parsed: ParsedReply, situation: Situation, *, opened: bool) -> Move:
    """The move in a reply of free text, by `env.reply`. `opened` says that it begins inside its reasoning."""
    if situation.config.env.reply == "text":
        return Move(text, malformed=not text.strip())
    if situation.config.env.reply == "tags":
        written, malformed = parse_reply(text, think=situation.prompter.think, opened=opened)
        with blaming_the_prompter():
            return Move(situation.prompter.command(written), malformed)
    if parsed.calls:
        return Move.calling(*parsed.calls)
    return Move(parsed.content, bool(parsed.error) or not parsed.content, error=parsed.error)


def scripted(action: str | ToolCall, config: Config) -> Decision:
    """The decision of a script or a person to take an action, with the reply that a model would write for it."""
    if isinstance(action, ToolCall):
        return Decision(Move.calling(action), calling(action))
    thought = f"I should {action}." if config.thinks else None
    return Decision(Move(action), {"role": "assistant", "content": write_command(action, config, thought)})
