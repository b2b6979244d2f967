"""Every setting of a run, as pydantic models. `loading` reads them from recipes and overrides."""

from t2spo_ray.config.algorithm import AlgorithmConfig, CreditConfig, GigpoConfig, PpoConfig
from t2spo_ray.config.base import Resources, Section, names_a_file, names_a_function, split_file_name
from t2spo_ray.config.env import (
    BUILT_IN_ENVS,
    GENERATED,
    CatalogueName,
    EnvConfig,
    GeneratorConfig,
    GoalKind,
    TaskType,
    WebShopConfig,
)
from t2spo_ray.config.estimator import EstimatorConfig, StateField
from t2spo_ray.config.learner import LearnerConfig, LoraConfig, WarmstartConfig
from t2spo_ray.config.model import TINY, ModelConfig, TinyConfig
from t2spo_ray.config.rollout import MAX_WORKERS, EvalConfig, RolloutConfig, VllmConfig
from t2spo_ray.config.run import RunConfig, WandbConfig
from t2spo_ray.config.schema import Config
from t2spo_ray.config.teacher import DISTILL, TeacherConfig

__all__ = [
    "BUILT_IN_ENVS",
    "DISTILL",
    "GENERATED",
    "MAX_WORKERS",
    "TINY",
    "AlgorithmConfig",
    "CatalogueName",
    "Config",
    "CreditConfig",
    "EnvConfig",
    "EstimatorConfig",
    "EvalConfig",
    "GeneratorConfig",
    "GigpoConfig",
    "GoalKind",
    "LearnerConfig",
    "LoraConfig",
    "ModelConfig",
    "PpoConfig",
    "Resources",
    "RolloutConfig",
    "RunConfig",
    "Section",
    "StateField",
    "TaskType",
    "TeacherConfig",
    "TinyConfig",
    "VllmConfig",
    "WandbConfig",
    "WarmstartConfig",
    "WebShopConfig",
    "names_a_file",
    "names_a_function",
    "split_file_name",
]
