"""The adapter for the games of TextWorldExpress: `env.name=twx:GAME`. They run in Java."""

import json
import shutil
from functools import cache
from importlib.util import find_spec
from typing import Any

from envs.gym_text import GymText
from envs.protocol import Observation
from t2spo_ray.errors import ConfigError

FOLDS = {"train": "train", "valid": "dev", "test": "test"}


class TextWorldExpress:
    """A game by its name. The other options are its parameters, such as `numLocations`.

    Each split has the library's own objects for it, unless `fold` names one set of them for all splits.
    """

    def __init__(self, game: str, fold: str | None = None, **options: Any) -> None:
        self._server = _gateway().jvm.textworldexpress.runtime.PythonInterface()
        self._fold = fold
        if fault := self._server.load(game, ",".join(f"{name}={int(value)}" for name, value in options.items())):
            raise ConfigError(f"env.name=twx:{game}: {fault}")

    def tasks(self, split: str) -> list[str]:
        return [f"{self._fold or FOLDS[split]}-{seed}" for seed in GymText(None).tasks(split)]

    def reset(self, task: str) -> Observation:
        fold, seed = task.split("-")
        state = json.loads(self._server.generateNewGameJSON(int(seed), fold, False))
        self._score = 0.0
        return Observation(state["observation"], sorted(state["validActions"]), goal=self._server.getTaskDescription())

    def step(self, action: str) -> Observation:
        state = json.loads(self._server.stepJSON(action))
        reward = state["score"] - self._score
        self._score = state["score"]
        won = state["tasksuccess"] or self._score >= 1
        return Observation(
            state["observation"], sorted(state["validActions"]), reward, won or state["taskfailure"], won
        )


@cache
def _gateway() -> Any:
    """This process's Java machine, on loopback. The library's own class would start one for each episode in play."""
    if not (find_spec("textworld_express") and shutil.which("java")):
        raise ConfigError("env.name=twx:GAME needs Java and the `twx` extra. Install them on every node")
    from py4j.java_gateway import GatewayParameters, JavaGateway, launch_gateway
    from textworld_express.constants import BASEPATH, JAR_PATH

    port, token = launch_gateway(classpath=JAR_PATH, die_on_exit=True, cwd=BASEPATH, enable_auth=True)
    return JavaGateway(gateway_parameters=GatewayParameters(port=port, auth_token=token))
