"""Small tasks on which GRPO finds the best policy, and on which step credit can mislead.

A task is a generator. It yields a `Turn`, is sent an action, and returns an `End`.
The player is a table over whole histories, so only the credit limits what it learns.
"""

from collections import defaultdict
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.random import Generator as Rng

from t2spo_ray import Trajectory
from t2spo_ray.types import Ending, Floats


class Turn(NamedTuple):
    """An observation, its commands, and the reward of the action that led to it."""

    text: str
    commands: Sequence[str]
    reward: float = 0.0


class End(NamedTuple):
    """An ending, and the reward of the last action."""

    ending: Ending
    reward: float = 0.0


Game = Generator[Turn, str, End]
Task = Callable[[Rng], Game]

WON = End("success", 1.0)
LOST = End("failure")
OUT_OF_STEPS = End("truncated")


def lock(rng: Rng, texts: Sequence[str] = ("Press three buttons.", "Click.", "red", "blue")) -> Game:
    """Different states read the same."""
    task, click, red, blue = texts
    pressed = []
    for text in (task, click, click):
        pressed.append((yield Turn(text, [red, blue])))
    return WON if pressed == [red, red, blue] else LOST


def key_and_door(rng: Rng) -> Game:
    """What is in hand is not shown again."""
    text = "Open the door. A key lies here."
    has_key = at_door = False
    for _ in range(6):
        action = yield Turn(text, ["take key", "go north", "open door", "wait"])
        text = "Nothing happens."
        if action == "open door" and at_door:
            return WON if has_key else LOST
        if action == "take key" and not at_door:
            has_key, text = True, "Taken."
        if action == "go north":
            at_door, text = True, "You stand before a door."
    return OUT_OF_STEPS


def write(rng: Rng) -> Game:
    """A tool answers OK to right and wrong calls alike, and the closing words do not matter."""
    call = yield Turn("Set the city to Rome.", ["set Rome", "set Oslo", "set Lima", "set Bern"])
    yield Turn("OK", [f"say {number}" for number in range(12)])
    return WON if call == "set Rome" else LOST


def research(rng: Rng) -> Game:
    """Reading changes nothing in the world, and is the only way to know the answer."""
    answer = rng.choice(["yes", "no"])
    text = "Answer the question."
    for _ in range(6):
        if (yield Turn(text, ["read", "open form"])) == "open form":
            said = yield Turn("The form is open.", ["yes", "no"])
            return WON if said == answer else LOST
        text = f"The file says {answer}."
    return OUT_OF_STEPS


def shortcut(rng: Rng) -> Game:
    """A jump works six times in ten. The long way always does."""
    if (yield Turn("Cross the gorge.", ["jump", "walk"])) == "jump":
        return WON if rng.random() < 0.6 else LOST
    for metres in range(14):
        yield Turn(f"{metres} metres along the path.", ["walk"])
    return WON


def buy_at_once(rng: Rng) -> Game:
    """A partial score now, or the full one after four right choices."""
    for chosen in range(4):
        if (yield Turn(f"{chosen} options are chosen.", ["buy", "choose"])) == "buy":
            return End("failure", 0.7)
    yield Turn("4 options are chosen.", ["buy"])
    return WON


def mine(rng: Rng) -> Game:
    """A small reward can be had again and again, until the time is up. The best play digs five times and leaves."""
    reward = 0.0
    for _ in range(6):
        if (yield Turn("A mine.", ["dig", "leave"], reward)) == "leave":
            return End("success", 0.8)
        reward = 0.04
    return End("truncated", reward)


def toll_road(rng: Rng) -> Game:
    """Every reward is negative. Giving up costs 10, and the three steps to the town cost 1 each."""
    for mile in range(3):
        action = yield Turn(f"Reach the town. Mile {mile}.", ["drive", "give up"], -1.0 if mile else 0.0)
        if action == "give up":
            return End("failure", -10.0)
    return End("success", -1.0)


def night_watch(rng: Rng) -> Game:
    """Running out of steps is the best ending. Going home early pays most of it."""
    for hour in range(8):
        commands = ["stay", "go home"] if hour < 2 else ["stay"]
        if (yield Turn(f"Keep watch. It is hour {hour}.", commands)) == "go home":
            return End("failure", 0.7)
    return End("truncated", 1.0)


def garden(rng: Rng) -> Game:
    """Every episode runs out of steps. Eating the seed pays a little at once, and planting it more at the end."""
    planted = (yield Turn("You have a seed.", ["eat", "plant"])) == "plant"
    for day in range(14):
        yield Turn(f"Day {day}.", ["wait"], 0.0 if planted or day else 0.5)
    return End("truncated", float(planted))


def lottery(rng: Rng) -> Game:
    """The better choice usually pays nothing, so a tight bound on credit prefers the worse."""
    choice = yield Turn("Choose a prize.", ["coin", "ticket"])
    yield Turn("You wait for the draw.", ["wait"])
    if choice == "coin":
        return End("failure", 0.1)
    return WON if rng.random() < 0.4 else LOST


def maze(rng: Rng) -> Game:
    """Nobody gets out. Beside another task, it keeps half of all episodes running out of steps."""
    for _ in range(16):
        yield Turn("Leave the maze.", ["wander"])
    return OUT_OF_STEPS


def repaid(task: Task, factor: float = 1.0, offset: float = 0.0, noise: float = 0.0) -> Task:
    """The task with each reward times `factor` and plus Gaussian noise, and with `offset` added to the last."""

    def play(rng: Rng) -> Game:
        game = task(rng)
        turn = next(game)
        while True:
            action = yield turn._replace(reward=factor * turn.reward + noise * rng.normal())
            try:
                turn = game.send(action)
            except StopIteration as stop:
                return stop.value._replace(reward=factor * stop.value.reward + noise * rng.normal() + offset)

    return play


@dataclass(frozen=True)
class Trap:
    """A task, with the mean returns that count as 0 and as 1."""

    task: Task
    worst: float = 0.0
    best: float = 1.0
    beside: Task | None = None
    """What the round's second group plays in place of the task. It is not scored."""


TRAPS = {
    "lock": Trap(lock),
    "key_and_door": Trap(key_and_door),
    "write": Trap(write),
    "research": Trap(research),
    "shortcut": Trap(shortcut),
    "buy_at_once": Trap(buy_at_once),
    "mine": Trap(mine),
    "times_100": Trap(repaid(key_and_door, factor=100), best=100),
    "times_0.01": Trap(repaid(key_and_door, factor=0.01), best=0.01),
    "plus_1000": Trap(repaid(key_and_door, offset=1000), worst=1000, best=1001),
    "minus_1000": Trap(repaid(key_and_door, offset=-1000), worst=-1000, best=-999),
    "noise": Trap(repaid(key_and_door, noise=0.2)),
    "chinese": Trap(partial(lock, texts=("先按两次红色再按蓝色。", "咔哒。", "按红色", "按蓝色"))),
    "toll_road": Trap(toll_road, worst=-10, best=-3),
    "night_watch": Trap(night_watch),
    "garden": Trap(garden),
    "lottery": Trap(lottery, best=0.4),
    "shortcut_beside_maze": Trap(shortcut, beside=maze),
}


class TablePlayer:
    """A softmax over the commands for each whole history."""

    def __init__(self, rng: Rng) -> None:
        self._rng = rng
        self._logits: dict[tuple[str, ...], Floats | float] = defaultdict(float)
        self._slopes: list[tuple[tuple[str, ...], Floats]] = []

    def play(self, task: Task, group: int) -> Trajectory:
        """One episode, whose choices are kept for `learn`."""
        game = task(self._rng)
        turns = [next(game)]
        actions: list[str] = []
        while True:
            history = (*(turn.text for turn in turns), *actions)
            actions.append(self._choose(history, turns[-1].commands))
            try:
                turns.append(game.send(actions[-1]))
            except StopIteration as stop:
                turns.append(Turn("", [], stop.value.reward))
                texts, commands, rewards = zip(*turns, strict=True)
                return Trajectory(texts[0], texts, actions, stop.value.ending, group, commands, rewards=rewards[1:])

    def learn(self, advantages: Floats, rate: float = 0.15) -> None:
        """One policy-gradient step. Like Adam, it ignores the advantages' scale."""
        scaled = advantages / (np.sqrt(np.mean(advantages**2)) + 1e-9)
        for (history, slope), advantage in zip(self._slopes, scaled, strict=True):
            self._logits[history] = self._logits[history] + rate * advantage * slope
        self._slopes = []

    def _choose(self, history: tuple[str, ...], commands: Sequence[str]) -> str:
        chance = np.exp(np.zeros(len(commands)) + self._logits[history])
        chance /= chance.sum()
        pick = self._rng.choice(len(commands), p=chance)
        self._slopes.append((history, np.eye(len(commands))[pick] - chance))
        return commands[pick]


def final_score(
    trap: Trap, advantages: Callable[[list[Trajectory]], list[Floats]], seed: int, rounds: int = 60, size: int = 8
) -> float:
    """The trained player's mean return over 400 episodes, between the trap's worst and best. A round has two groups."""
    player = TablePlayer(np.random.default_rng(seed))
    tasks = [trap.task, trap.beside or trap.task]
    for _ in range(rounds):
        batch = [player.play(task, group) for group, task in enumerate(tasks) for _ in range(size)]
        player.learn(np.concatenate(advantages(batch)))
    mean_return = np.mean([np.sum(player.play(trap.task, 0).rewards) for _ in range(400)])
    return float((mean_return - trap.worst) / (trap.best - trap.worst))
