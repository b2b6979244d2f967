"""An agent that is a program in another language. It needs Node.js 18 or later.

t2spo train agent env.name=examples/program_agent.py
"""

import os
import subprocess
from pathlib import Path
from typing import Any

PROGRAM = Path(__file__).with_suffix(".mjs")


class ProgramAgent:
    def tasks(self, split: str) -> list[str]:
        return [str(n) for n in (range(10, 100) if split == "train" else range(10))]

    def run(self, task: str, endpoint: Any) -> bool:
        settings = {"OPENAI_BASE_URL": endpoint.base_url, "OPENAI_API_KEY": endpoint.api_key, "MODEL": endpoint.model}
        answer = subprocess.check_output(["node", PROGRAM, f"{task} + 1 ="], env=os.environ | settings, text=True)
        return str(int(task) + 1) in answer
