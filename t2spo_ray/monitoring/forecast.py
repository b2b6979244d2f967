"""How long a run has to go, and which stage takes most of that."""

from t2spo_ray.config import Config
from t2spo_ray.types import Metrics

REMEDIES = {
    "rollout": "more rollout.workers",
    "tools": "rollout.staleness, with a higher rollout.concurrency",
    "credit": "a lower estimator.history_rows",
    "learner": "more learner.ranks",
}


def time_left(round: int, times: Metrics, config: Config) -> str:
    """The time from this round to the last, as `H:MM:SS`. `times` has the latest `time/` metric of each phase."""
    last = config.run.rounds
    every = config.eval.every
    evaluations = sum(later % every == 0 or later == last for later in range(round + 1, last + 1)) if every else 0
    seconds = (last - round) * sum(_stages(times, 0).values()) + evaluations * times.get("time/eval", 0)
    minutes, rest = divmod(int(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02d}:{rest:02d}"


def bottleneck(times: Metrics, tool_share: float) -> str:
    """The line to print after a job's first round."""
    stages = _stages(times, tool_share)
    slowest = max(stages, key=lambda stage: stages[stage])
    shares = ", ".join(f"{stage} {seconds / sum(stages.values()):.0%}" for stage, seconds in stages.items())
    return f"speed: bound by {slowest} ({shares}). What helps: {REMEDIES[slowest]}"


def _stages(times: Metrics, tool_share: float) -> dict[str, float]:
    return {
        "rollout": times["time/rollout"] * (1 - tool_share),
        "tools": times["time/rollout"] * tool_share,
        "credit": times["time/credit"],
        "learner": times["time/read"] + times["time/update"] + times["time/broadcast"],
    }
