"""How an ALFWorld state is worded for the policy and for the estimator."""

from collections.abc import Sequence
from functools import lru_cache

from envs.prompter import Prompter
from envs.protocol import Observation, Turn

TASK_MARK = "\n\nYour task is to: "
REFUSED = "Nothing happens."
HANDLING = ("take ", "move ", "put ", "clean ", "heat ", "cool ", "slice ", "use ")


class AlfWorldPrompter(Prompter):
    """The prompter for ALFWorld, whose deeds are the actions that handled an object."""

    role = "You are an agent in a text-based household, and you act by typing commands."
    max_action_chars = 100

    def task(self, first: str) -> str:
        return first.partition(TASK_MARK)[2].strip()

    def scene(self, text: str) -> str:
        scene, opening, _ = text.partition(TASK_MARK)
        return scene.partition("\n\n")[2] if opening else text

    def deeds(self, past: Sequence[Turn], now: Observation) -> list[str]:
        handling = [at for at, turn in enumerate(past) if turn.action.startswith(HANDLING)]
        results = [past[at + 1].observation if at + 1 < len(past) else now.text for at in handling]
        return [past[at].action for at, result in zip(handling, results, strict=True) if result != REFUSED]

    def identity(self, past: Sequence[Turn], now: Observation) -> str:
        """The commands, which show the place and what is in reach; where moved objects are, and what was done to them.

        The observation is left out, so that `look` or a refused command leads back to the same state.
        """
        return "\n".join([*sorted(now.actions), _effects(tuple(self.deeds(past, now)))])

    def shown_actions(self, now: Observation) -> list[str]:
        return [action for action in now.actions if action != "help"]

    def standing_actions(self, past: Sequence[Turn], now: Observation) -> list[str]:
        first = past[0].actions if past else now.actions
        return [action for action in first if action.startswith("go to ") or action in ("inventory", "look")]

    def command(self, action: str) -> str:
        return action.lower()


@lru_cache(maxsize=4096)
def _effects(deeds: tuple[str, ...]) -> str:
    """What some deeds add up to, in whatever order they were done."""
    facts: dict[str, str] = {}
    for verb, *words in map(str.split, deeds):
        thing = " ".join(words[:2])
        if verb in ("take", "move", "put"):
            facts[thing] = "in hand" if verb == "take" else " ".join(words[3:])
        else:
            facts[f"{thing} {'temperature' if verb in ('heat', 'cool') else verb}"] = verb
    return repr(sorted(facts.items()))
