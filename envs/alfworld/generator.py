"""New games, each made on demand from its task id and a seed."""

import hashlib
import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from envs.alfworld import pddl
from envs.alfworld.dialect import Dialect
from envs.alfworld.game import Game
from envs.alfworld.rooms import ITEMS, LAMP, OPENABLE, REPEATS, ROOMS, Room
from envs.alfworld.tasks import APPLIANCES, FOLDERS, SENTENCES
from t2spo_ray.config import GeneratorConfig
from t2spo_ray.errors import DataError

SPLITS = ("train", "valid_seen", "valid_unseen")
_SHARES = ("train",) * 6 + ("valid_seen", "valid_unseen")


@dataclass(frozen=True)
class Scene:
    """A drawn game, before it has ids."""

    task_type: str
    item: str
    target: str
    receptacles: list[tuple[str, list[str]]]
    """Each receptacle's kind, with the kinds of the objects in it."""

    @property
    def split(self) -> str:
        """The one split that may hold this scene, whatever the seed, the numbering or the task's phrasing."""
        room = sorted((kind, sorted(items)) for kind, items in self.receptacles)
        digest = hashlib.sha256(repr((self.task_type, self.item, self.target, room)).encode()).digest()
        return _SHARES[digest[0] % len(_SHARES)]


class GeneratedGames:
    """The games of one generator configuration."""

    def __init__(self, config: GeneratorConfig) -> None:
        self._config = config

    def tasks(self, split: str) -> Sequence[str]:
        if split not in SPLITS:
            raise DataError(f"Generated ALFWorld has no split {split!r}. Choose one of: {', '.join(SPLITS)}.")
        return _list_split(self._config, split)

    def game(self, task: str) -> Game:
        return _game(self._config, task)

    def document(self, task: str) -> dict[str, str]:
        problem, sentence = _generate(self._config, task)
        return {"pddl_problem": pddl.write(problem), "task": sentence}

    def origin(self, task: str) -> str:
        return f"the generated game {task}"


def _count(config: GeneratorConfig, split: str) -> int:
    return config.train_games if split == "train" else config.eval_games


def _task_type(config: GeneratorConfig, index: int) -> str:
    return config.task_types[index % len(config.task_types)]


def _task_id(config: GeneratorConfig, split: str, index: int) -> str:
    return f"{split}/{FOLDERS[_task_type(config, index)]}-{index:06d}/trial_{config.seed}"


@lru_cache(maxsize=32)
def _list_split(config: GeneratorConfig, split: str) -> tuple[str, ...]:
    return tuple(sorted(_task_id(config, split, index) for index in range(_count(config, split))))


def _locate(config: GeneratorConfig, task: str) -> tuple[str, int]:
    split = task.partition("/")[0]
    number = task.rpartition("/")[0].rpartition("-")[2]
    index = int(number) if number.isdecimal() else -1
    if split not in SPLITS or not 0 <= index < _count(config, split) or task != _task_id(config, split, index):
        raise DataError(
            f"Unknown ALFWorld task {task!r}: these env.generator settings make no such game. "
            f"Use an id from tasks(split), such as {_task_id(config, 'train', 0)!r}."
        )
    return split, index


@lru_cache(maxsize=2048)
def _game(config: GeneratorConfig, task: str) -> Game:
    return Game(*_generate(config, task), Dialect())


def _generate(config: GeneratorConfig, task: str) -> tuple[pddl.Problem, str]:
    split, index = _locate(config, task)
    task_type = _task_type(config, index)
    rng = random.Random(task)  # The id holds the seed, and a string seeds alike in every process.
    room = rng.choice([room for room in ROOMS.values() if task_type in room.task_types])
    while (scene := _draw(rng, room, task_type, config)) is None or scene.split != split:
        pass
    return _problem(scene), rng.choice(SENTENCES[task_type]).format(item=scene.item, target=scene.target)


def _draw(rng: random.Random, room: Room, task_type: str, config: GeneratorConfig) -> Scene | None:
    """A scene that can be won and is not won yet, or None if the drawn furniture does not suit the task."""
    appliance = APPLIANCES.get(task_type)
    furniture = _furnish(rng, room, appliance, config.receptacles)
    places = {kind: [i for i, name in enumerate(furniture) if name in ITEMS[kind].places] for kind in ITEMS}

    item = rng.choice([kind for kind in room.items if not appliance or f"{task_type}able" in ITEMS[kind].properties])
    if task_type == "look":
        targets = [LAMP] if places[LAMP] else []
    else:
        targets = sorted({furniture[i] for i in places[item] if furniture[i] != appliance})
    if not targets:
        return None
    target = rng.choice(targets)
    places[item] = [i for i in places[item] if furniture[i] != target]
    if not places[item]:
        return None

    objects = {"look": [item, LAMP], "pick_two": [item, item]}.get(task_type, [item])
    objects += rng.choices([kind for kind in room.items if places[kind]], k=config.objects - len(objects))
    receptacles: list[tuple[str, list[str]]] = [(kind, []) for kind in furniture]
    for kind in objects:
        receptacles[rng.choice(places[kind])][1].append(kind)
    return Scene(task_type, item, target, receptacles)


def _furnish(rng: random.Random, room: Room, appliance: str | None, size: int) -> list[str]:
    """Up to seven receptacles all differ. Past that, about every second one repeats a kind."""
    distinct = min(size, (size + 7) // 2, len(room.receptacles))
    furniture = [appliance] if appliance else []
    furniture += rng.sample([kind for kind in room.receptacles if kind != appliance], distinct - len(furniture))
    furniture += rng.choices(room.receptacles, [REPEATS.get(kind, 0) for kind in room.receptacles], k=size - distinct)
    rng.shuffle(furniture)
    return furniture


def _problem(scene: Scene) -> pddl.Problem:
    facts: pddl.Facts = defaultdict(set)
    facts["atlocation"].add(("agent1", "loc_bar_start"))
    present = {item for _, items in scene.receptacles for item in items}
    for i, (kind, items) in enumerate(scene.receptacles):
        receptacle = _entity(kind, f"{i:03d}")
        location = f"loc_bar_{i:03d}"
        facts["receptacletype"].add((receptacle, f"{kind}type"))
        facts["receptacleatlocation"].add((receptacle, location))
        facts["cancontain"].update((f"{kind}type", f"{item}type") for item in present if kind in ITEMS[item].places)
        if kind in OPENABLE:
            facts["openable"].add((receptacle,))
        for j, item in enumerate(items):
            entity = _entity(item, f"{i:03d}_{j:03d}")
            facts["objecttype"].add((entity, f"{item}type"))
            facts["inreceptacle"].add((entity, receptacle))
            facts["objectatlocation"].add((entity, location))
            for predicate in ITEMS[item].properties:
                facts[predicate].add((entity,))
    return pddl.Problem(dict(facts), pddl.Goal(scene.task_type, f"{scene.item}type", f"{scene.target}type"))


def _entity(kind: str, tag: str) -> str:
    """An id that upstream shows as `kind N`. It appends "basin" to the name of any id that holds the word."""
    stem = kind.removesuffix("basin")
    return f"{stem}_bar_{tag}" + ("_bar_basin" if stem != kind else "")
