"""The episodes of a half-trained policy, by a script whose replies are as long as a model's."""

import random
from collections.abc import Sequence
from itertools import cycle, islice

import numpy as np

from actors.rollout.episode import Decision, Situation
from actors.rollout.loop import play_in_turn
from actors.rollout.moves import Move
from benchmarks.real_work import reply_length
from envs import EnvSpec, Teacher
from t2spo_ray.config import Config
from t2spo_ray.modeling.chat import Chat
from t2spo_ray.prompt import Prompt
from t2spo_ray.types import Assignment, Episode, Reply

NOISE = 0.7
"""How often the script acts at random."""
MEAN_REPLY = 100
THOUGHT = " I should think about where the object may be, and what I have tried so far."


def scripted_episodes(spec: EnvSpec, chat: Chat, config: Config, assignments: Sequence[Assignment]) -> list[Episode]:
    """The assignments' episodes, with the prompts and replies that a model would have had."""
    thought = chat.encode_text(THOUGHT)
    rng = random.Random(0)
    teacher: Teacher | None = None

    async def decide(situation: Situation) -> Decision:
        nonlocal teacher
        if not (teacher and situation.past):
            teacher = spec.teacher(situation.env, situation.now, rng)
        action = str(teacher(situation.past, situation.now))
        action = rng.choice(situation.choices()) if rng.random() < NOISE else action
        start, end = chat.encode_text("<think>"), chat.encode_reply(f"</think><action>{action}</action>")
        length = reply_length(MEAN_REPLY, situation.assignment.seed, len(situation.past))
        ids = np.array([*start, *islice(cycle(thought), max(1, length - len(start) - len(end))), *end], np.int32)
        prompt = Prompt(chat.encode_prompt(situation.messages[0]["content"]))
        reply = Reply(ids, np.zeros(len(ids), np.float32))
        return Decision(Move(action), {"role": "assistant", "content": ""}, prompt, reply)

    return play_in_turn(decide, spec, config, assignments)
