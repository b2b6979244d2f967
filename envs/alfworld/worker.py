"""A process that plays games on the real `alfworld` package. `pool.py` runs this file as a script.

It reads a JSON request a line, `{slot, game}` or `{slot, action}`, and answers each with a line.
It ends with its input, and so with its parent.
"""

import json
import os
import sys
import traceback
from pathlib import Path
from typing import Any


class Slots:
    """The package's environments, set up as its own `AlfredTWEnv` does, and reused from game to game."""

    def __init__(self) -> None:
        self._envs: dict[int, Any] = {}

    def load(self, slot: int, game: dict[str, str]) -> dict[str, Any]:
        if slot not in self._envs:
            self._envs[slot] = _make_env()
        env = self._envs[slot]
        game = _complete(game)
        try:
            env.load(game)
            return _reply(env.reset())
        except (MemoryError, OSError):
            raise
        except (Exception, SystemExit) as error:  # The planner's translator exits on some bad input.
            return {"bad_game": f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"}

    def step(self, slot: int, action: str) -> dict[str, Any]:
        state, _, _ = self._envs[slot].step(action)
        return _reply(state)


def _make_env() -> Any:
    from alfworld.agents.environment.alfred_tw_env import AlfredDemangler
    from textworld import EnvInfos
    from textworld.envs import PddlEnv

    return AlfredDemangler(PddlEnv(EnvInfos(won=True, admissible_commands=True)))


def _complete(game: dict[str, str]) -> dict[str, str]:
    """Gives a generated game, which is only a problem and a sentence, the package's domain and grammar."""
    if "grammar" in game:
        return game
    from alfworld.info import ALFRED_PDDL_PATH, ALFRED_TWL2_PATH

    return {
        "pddl_domain": Path(ALFRED_PDDL_PATH).read_text(encoding="utf-8"),
        "grammar": Path(ALFRED_TWL2_PATH).read_text(encoding="utf-8").replace("UNKNOWN GOAL.", game["task"]),
        "pddl_problem": game["pddl_problem"],
    }


def _reply(state: Any) -> dict[str, Any]:
    return {"text": state.feedback, "actions": state["admissible_commands"], "won": bool(state["won"])}


def main() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # The planner prints.
    slots = Slots()
    for request in map(json.loads, sys.stdin.buffer):
        try:
            reply = slots.load(**request) if "game" in request else slots.step(**request)
        except Exception:
            reply = {"error": traceback.format_exc()}
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
