"""A taskset of verifiers' with a tool server and two weighted rewards."""

import os
from pathlib import Path

import verifiers.v1 as vf

__all__ = ["Vault"]


class Tools(vf.Toolset[vf.SharedToolsetConfig]):
    TOOL_PREFIX = "vault"

    @vf.tool
    def code(self, door: int) -> str:
        """The code of a door."""
        return str(door * 111)


class Door(vf.Task[vf.TaskData]):
    @vf.reward(weight=2.0)
    async def right(self, trace: vf.Trace) -> float:
        return float(trace.last_reply == str(self.data.idx * 111))

    @vf.reward(weight=-0.25)
    async def calls(self, trace: vf.Trace) -> float:
        return len(trace.tool_messages)


class Doors(vf.TasksetConfig):
    doors: int = 100


class Vault(vf.Taskset[Door, Doors]):
    def load(self):
        return [Door(vf.TaskData(prompt=f"Door {n}", system_prompt="Open it.")) for n in range(self.config.doors)]

    @classmethod
    def toolsets(cls, config):
        return [Tools(vf.SharedToolsetConfig())]


if __name__ == "__main__":
    Path.home().joinpath(f"server-{os.getpid()}").touch()
    Tools.run()
