"""T2SPO: step-level credit for LLM agents. The method, its settings and its stored formats; no Ray."""

from t2spo_ray.method.algorithm import Algorithm
from t2spo_ray.method.standalone import make_algorithm
from t2spo_ray.method.t2spo import step_credit
from t2spo_ray.method.trajectory import Trajectory
from t2spo_ray.types import Advantages, Batch, Needs

__all__ = ["Advantages", "Algorithm", "Batch", "Needs", "Trajectory", "make_algorithm", "step_credit"]
