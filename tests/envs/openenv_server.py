"""Two environments on the real OpenEnv server: python -m tests.envs.openenv_server PORT"""

import sys

import uvicorn
from fastapi import FastAPI
from fastmcp import FastMCP
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation


class Say(Action):
    """Say a word."""

    word: str


class Heard(Observation):
    text: str


class Won(Observation):
    winner: str = "you"
    success: bool = True


class Parrot(Environment):
    state = State()

    def reset(self, seed=None, episode_id=None, **options):
        self.word = f"{options.get('stem', 'word')}{seed}"
        return Heard(text=f"Say {self.word}.")

    def step(self, action, **_):
        if action.word == f"{self.word}!":
            return Won(reward=1.0, done=True)
        right = action.word == self.word
        return Heard(
            text="Yes." if right else "No.", reward=float(right), done=right, metadata={"length": len(action.word)}
        )


class Adder(MCPEnvironment):
    state = State()

    def __init__(self):
        tools = FastMCP("adder")

        @tools.tool
        def add(a: int, b: int) -> int:
            """Add two numbers."""
            return a + b

        super().__init__(tools)

    def reset(self, seed=None, episode_id=None, **_):
        return Observation(metadata={"question": "What is 1 + 2?"})

    def _step_impl(self, action, **_):
        return Observation()


if __name__ == "__main__":
    app = FastAPI()
    app.mount("/parrot", create_fastapi_app(Parrot, Say, Heard))
    app.mount("/adder", create_fastapi_app(Adder, CallToolAction, CallToolObservation))
    uvicorn.run(
        app, host="127.0.0.1", port=int(sys.argv[1]), log_level="warning", ws_ping_interval=0.2, ws_ping_timeout=2
    )
