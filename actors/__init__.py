"""The processes of a run: the driver, the backends that place the work, the actors, and the rollout loop."""

import os

QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "WANDB_ERROR_REPORTING": "false",
    # Under `uv run`, Ray would upload the working folder and build an environment for each worker.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}

# These libraries read their variables on import, and every process of a run imports this package first.
os.environ.update({name: value for name, value in QUIET.items() if name not in os.environ})
