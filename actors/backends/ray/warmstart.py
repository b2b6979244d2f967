"""The warm start on Ray."""

import ray
from ray.exceptions import RayError

from actors.backends.ray.cluster import spawn
from actors.workers import Job, WarmstartActor
from actors.workers.faults import is_loss, summarize
from actors.workers.handles import remote
from t2spo_ray.errors import T2spoError
from t2spo_ray.monitoring.terminal import Terminal
from t2spo_ray.runs.folder import WARMSTART, Progress


def warm_start_in_actor(job: Job, terminal: Terminal) -> None:
    """Make the warm start on the learner's hardware, beginning again if its actor dies."""
    config = job.config
    for attempts_left in range(config.run.recoveries, -1, -1):
        actor = spawn(job, WarmstartActor, config.learner)
        try:
            with job.run.new_checkpoint(WARMSTART, Progress()) as draft:
                losses = remote(actor, WarmstartActor.train)(draft)  # from a generator, a reference for each
                terminal.warm_start(map(ray.get, losses), config.warmstart.steps)  # type: ignore[call-overload]
            return
        except RayError as error:
            if not is_loss(error):
                raise
            if not attempts_left:
                raise T2spoError(f"the warm start's actor keeps dying: {summarize(error)}") from error
            terminal.warn(f"the warm start begins again, since its actor died: {summarize(error)}")
        finally:
            ray.kill(actor)
