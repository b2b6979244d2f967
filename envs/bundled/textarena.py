"""The adapter for TextArena's games of one or two players: `env.name=textarena:ID`."""

import copy
import difflib
import random
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from envs.gym_text import GymText
from envs.protocol import Observation
from t2spo_ray.config import names_a_function
from t2spo_ray.errors import ConfigError
from t2spo_ray.packages import load_attribute, require_extra

MOVE = re.compile(r"\[[^\[\]\n]+\]")
MAX_TRIES = 500
"""How many moves the random opponent tries, to find one that the game accepts."""


class TextArena:
    """A game by its id. A task is a seed, which also decides the policy's seat. Other options go to `textarena.make`.

    `opponent` is `random`, `self` or `FILE.py:FUNCTION`, which turns the text that it has seen into a move. Against
    itself a policy always wins half, so with `self` the held-out tasks are played against `eval_opponent`.
    """

    seeds = GymText.seeds
    tasks = GymText.tasks

    def __init__(self, id: str, opponent: str = "random", eval_opponent: str = "random", **options: Any) -> None:
        require_extra(f"env.name=textarena:{id}", "textarena", "textarena")
        import textarena

        if id not in (known := textarena.envs.registration.ENV_REGISTRY):
            raise ConfigError(
                f"env.name: TextArena has no {id}. Its nearest are {difflib.get_close_matches(id, known)}"
            )
        self._game = textarena.make(id, **options)
        self._kinds = textarena.ObservationType
        self._players = _players(self._game)
        self._opponent = None if opponent == "self" else self._fixed("opponent", opponent)
        self._eval_opponent = self._opponent or self._fixed("eval_opponent", eval_opponent)

    def reset(self, task: str) -> Observation:
        self._seed = int(task)
        self._other = self._opponent if self._seed in self.seeds["train"] else self._eval_opponent
        return self._begin(seat=self._seed % self._players)

    def step(self, action: str) -> Observation:
        state = self._game.state
        self._has_moved |= state.current_player_id == self._seat
        return self._next(rejected=not _is_accepted(self._game, action) and state.current_player_id == self._seat)

    def close(self) -> None:
        self._game.close()

    def _begin(self, seat: int) -> Observation:
        random.seed(self._seed)  # some games draw before they seed
        self._game.reset(num_players=self._players, seed=self._seed)
        self._seat = seat
        self._has_moved = False
        self._seen = [""] * self._players
        return self._next(rejected=False)

    def _next(self, *, rejected: bool) -> Observation:
        """What the policy sees next, in either seat, once any fixed opponent has moved."""
        state = self._game.state
        while self._other and not state.done and (mover := state.current_player_id) != self._seat:
            self._news(mover)
            self._game.step(self._other(self._seen[mover]))
        if state.done and not self._has_moved:  # the opponent has forfeited, which leaves nothing to learn from
            return self._begin(seat=1 - self._seat)
        if not state.done:
            mover = state.current_player_id
            return Observation(self._news(mover), rejected=rejected, opponents_turn=mover != self._seat)
        rewards = state.rewards
        text = f"{self._news(self._seat)}\n{state.game_info[self._seat].get('reason') or ''}".strip()
        won = rewards[self._seat] > rewards[1 - self._seat] if self._players == 2 else None
        return Observation(text, reward=rewards[self._seat], done=True, success=won, rejected=rejected)

    def _news(self, player: int) -> str:
        """A player's new messages, without its own replies and any board that is out of date."""
        state = self._game.state
        news, state.observations[player] = state.observations[player], []
        outdated = [at for at, (*_, kind) in enumerate(news) if kind == self._kinds.GAME_BOARD][:-1]
        reply = self._kinds.PLAYER_ACTION
        text = "\n".join(
            f"Player {sender}: {message}" if kind == reply else str(message)
            for at, (sender, message, kind) in enumerate(news)
            if at not in outdated and (sender, kind) != (player, reply)
        )
        self._seen[player] += f"{text}\n"
        return text

    def _fixed(self, option: str, name: str) -> Callable[[str], str]:
        if name == "random":
            return self._random_move
        if not names_a_function(name):
            raise ConfigError(f"env.options.{option}: bad value {name!r}: use random, self or FILE.py:FUNCTION")
        return load_attribute(f"env.options.{option}", name)

    def _random_move(self, seen: str) -> str:
        """A move that the game accepts. It lists none, so those in its texts are tried, also with other numbers."""
        shown = sorted({*MOVE.findall(seen)})
        for _ in range(MAX_TRIES if shown else 0):
            move = random.choice(shown)
            if random.random() < 0.5:
                move = re.sub(r"\d+|\b[xX]\b", lambda _: str(random.randrange(10)), move)
            if _is_accepted(copy.deepcopy(self._game), move):
                return move
        raise ConfigError(
            f"the random opponent finds no valid move in {self._game.env_id}. Write one as FILE.py:FUNCTION, and name "
            "it in env.options.opponent, or for self-play in env.options.eval_opponent"
        )


def _is_accepted(game: Any, move: str) -> bool:
    """Make a move, and return whether it was valid."""
    state = game.state
    player, errors = state.current_player_id, state.error_count
    game.step(move)
    return state.error_count <= errors and not state.game_info[player]["invalid_move"]


def _players(game: Any) -> int:
    """A game says how many play it only by refusing other numbers, or by ignoring them."""
    for count in (1, 2):
        with suppress(AssertionError, ValueError):
            game.reset(num_players=count, seed=0)
            if game.state.num_players == count:
                return count
    raise ConfigError(f"env.name: {game.env_id} is not for one or two players. Choose a game that is")
