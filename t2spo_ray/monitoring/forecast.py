"""How long a run has to go, and which stage takes most of that."""

from t2spo_ray.config import Config
from t2spo_ray.types import Metrics

REMEDIES = {
    "rollout": "more rollout.workers",
    "tools": "rollout.staleness, with a higher rollout.concurrency",
    "credit": "a lower estimator.history_rows",
    "learner": "more learner.ranks",
}


def forecast(round: int, times: Metrics, tool_share: float, config: Config) -> str:
    """The line to print after a job's first round. `times` has the latest `time/` metric of each phase."""
    stages = {
        "rollout": times["time/rollout"] * (1 - tool_share),
        "tools": times["time/rollout"] * tool_share,
        "credit": times["time/credit"],
        "learner": times["time/read"] + times["time/update"] + times["time/broadcast"],
    }
    each = sum(stages.values())
    last = config.run.rounds
    every = config.eval.every
    evaluations = sum(later % every == 0 or later == last for later in range(round + 1, last + 1)) if every else 0
    minutes = ((last - round) * each + evaluations * times.get("time/eval", 0)) / 60
    left = f"{minutes / 60:.1f} hours" if minutes > 120 else f"{minutes:.1f} minutes"
    slowest = max(stages, key=lambda stage: stages[stage])
    shares = ", ".join(f"{stage} {seconds / each:.0%}" for stage, seconds in stages.items())
    return f"time left: about {left}, bound by {slowest} ({shares}). What helps: {REMEDIES[slowest]}"
