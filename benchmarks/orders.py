"""The tool testbed: pick, pack and ship an order. The first call decides the outcome, which shows only at the end.

`pick` takes an aisle's best match for the order, and only one aisle has the item. Any box and any carrier will do.
Held-out orders name items that training never shows, so the policy must know what kind of thing each is.

A call is written as `pick food`. In JSON, with the tools' schemas in the prompt, a round takes one core two minutes.
"""

import random

from envs import Observation

STOCK = {
    "food": "apple bread cheese rice banana butter carrot pasta honey onion soup cake lemon yogurt potato bacon "
    "tomato cookie sausage grapes cereal garlic pizza beans chocolate peach salad noodles",
    "tools": "hammer wrench drill saw pliers shovel chisel ladder axe clamp rake screws crowbar sander trowel vise "
    "screwdriver mallet nails spade grinder hacksaw spanner bolts hatchet chainsaw pickaxe toolbox",
    "clothes": "shirt jacket socks dress hat scarf jeans coat skirt boots sweater shorts vest pajamas belt gown "
    "trousers blouse gloves hoodie sandals raincoat pants cardigan shoes mittens robe leggings",
    "music": "guitar piano drum flute violin trumpet harp banjo tuba oboe cymbal organ ukulele bugle viola bongo "
    "cello clarinet harmonica trombone tambourine mandolin saxophone accordion fiddle xylophone bassoon bagpipes",
}
ITEMS = {aisle: names.split() for aisle, names in STOCK.items()}
AISLE_OF = {item: aisle for aisle, items in ITEMS.items() for item in items}
SPLITS = {"train": slice(16), "valid": slice(16, 22), "test": slice(22, 28)}
WORDINGS = ("Order: {}", "Please send: {}")
TOOLS = {"pick": [*ITEMS], "pack": ["paper", "wood", "plastic"], "ship": ["road", "rail", "air"]}
"""Each tool's arguments. The tools must be called in this order."""


class Orders:
    """A warehouse. Its teacher shows how the tools are called, and draws every argument at random."""

    def __init__(self) -> None:
        self._rng = random.Random(0)

    def tasks(self, split: str) -> list[str]:
        items = [item for items in ITEMS.values() for item in items[SPLITS[split]]]
        return [wording.format(item) for item in items for wording in WORDINGS]

    def reset(self, task: str) -> Observation:
        self._wanted = task.split()[-1]
        self._picked = ""
        self._due = [*TOOLS]
        return Observation(task)

    def step(self, action: str) -> Observation:
        tool, _, argument = action.strip().partition(" ")
        if tool != self._due[0] or argument not in TOOLS[tool]:
            return Observation("Error")
        del self._due[0]
        if tool == "pick":
            self._picked = self._best_match(argument)
            return Observation(self._picked)
        if tool == "pack":
            return Observation("OK")
        right = self._picked == self._wanted
        return Observation("OK", reward=float(right), done=True, success=right)

    def expert(self) -> str:
        tool = self._due[0]
        return f"{tool} {self._rng.choice(TOOLS[tool])}"

    def _best_match(self, aisle: str) -> str:
        if aisle == AISLE_OF[self._wanted]:
            return self._wanted
        return random.Random(f"{self._wanted} {aisle}").choice(ITEMS[aisle][SPLITS["train"]])
