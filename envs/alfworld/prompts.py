"""How an ALFWorld state is worded for the policy and for the estimator."""

from collections.abc import Sequence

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
        results = [*(turn.observation for turn in past), now.text][1:]
        worked = [turn.action for turn, result in zip(past, results, strict=True) if result != REFUSED]
        return [action for action in worked if action.startswith(HANDLING)]

    def shown_actions(self, now: Observation) -> list[str]:
        return [action for action in now.actions if action != "help"]

    def command(self, action: str) -> str:
        return action.lower()
