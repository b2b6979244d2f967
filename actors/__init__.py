"""The processes of a run: the driver, the backends that place the work, the actors, and the rollout loop."""

import os

QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "WANDB_ERROR_REPORTING": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",  # or the Agents SDK would send every episode to OpenAI
    # Under `uv run`, Ray would upload the working folder and build an environment for each worker.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
SHARING_CORES = {
    # Beside any busy process, Ray's workers would starve at its niceness of 15, and OpenMP's threads would spin while
    # they wait for one that has no core.
    "RAY_worker_niceness": "0",
    "OMP_WAIT_POLICY": "PASSIVE",
    "TOKENIZERS_PARALLELISM": "false",  # a prompt has a few new lines, and waking the threads costs more than those
}

# These libraries read their variables on import, and every process of a run imports this package first.
os.environ.update({name: value for name, value in (QUIET | SHARING_CORES).items() if name not in os.environ})
