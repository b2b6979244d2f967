"""The actors: thin wrappers that give the rollout loop, the estimator and the learner their files and hardware.

Ray runs each in a process of its own, and the local backend calls them as plain objects. Each builds its parts in a
method, not in its constructor, so that an error reaches the driver as itself. Heavy imports wait until then too,
which keeps torch out of the driver and Ray out of a local run.
"""

from actors.workers.base import Job, required_actors
from actors.workers.learner import LearnerActor, WarmstartActor
from actors.workers.memory import MemoryActor
from actors.workers.rollout import RolloutActor, WeightUpdate

__all__ = ["Job", "LearnerActor", "MemoryActor", "RolloutActor", "WarmstartActor", "WeightUpdate", "required_actors"]
