"""The whole config, and the rules that span its sections."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Self

from pydantic import model_validator

from t2spo_ray.config.algorithm import AlgorithmConfig, CreditConfig
from t2spo_ray.config.base import Section
from t2spo_ray.config.env import EnvConfig
from t2spo_ray.config.estimator import EstimatorConfig
from t2spo_ray.config.learner import LearnerConfig, WarmstartConfig
from t2spo_ray.config.model import TINY, ModelConfig
from t2spo_ray.config.rollout import EvalConfig, RolloutConfig
from t2spo_ray.config.run import RunConfig, WandbConfig
from t2spo_ray.config.teacher import TeacherConfig

Tree = dict[str, Any]


def flatten(tree: Tree, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The leaves of nested settings, each with its dotted key."""
    for name, value in tree.items():
        yield from flatten(value, f"{prefix}{name}.") if isinstance(value, dict) else [(f"{prefix}{name}", value)]


@dataclass(frozen=True)
class Origin:
    """Where a config's values came from, which a resume must know. It has no part in the equality of configs."""

    recipe: str | None = field(default=None, compare=False)
    """The bundled recipe that it builds on."""
    given: Tree = field(default_factory=dict, compare=False)
    """All the values that were given, from which the config is made."""
    typed: Tree = field(default_factory=dict, compare=False)
    """Those of them that did not come from a bundled recipe."""
    deliberate: frozenset[str] = field(default=frozenset(), compare=False)
    """The keys that the user set for this algorithm. One that it would ignore is refused."""


class Config(Section):
    """Every setting of a run. The defaults are the paper-scale ALFWorld recipe, short of data and hardware."""

    run: RunConfig = RunConfig()
    env: EnvConfig = EnvConfig()
    model: ModelConfig = ModelConfig()
    rollout: RolloutConfig = RolloutConfig()
    eval: EvalConfig = EvalConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    credit: CreditConfig = CreditConfig()
    estimator: EstimatorConfig = EstimatorConfig()
    teacher: TeacherConfig = TeacherConfig()
    learner: LearnerConfig = LearnerConfig()
    warmstart: WarmstartConfig = WarmstartConfig()
    wandb: WandbConfig = WandbConfig()
    _origin: Origin = Origin()

    @property
    def origin(self) -> Origin:
        """Where the values came from. In a config that was built in Python, all that were given count as typed."""
        if self._origin.given:
            return self._origin
        given = self.model_dump(exclude_unset=True)
        return Origin(None, given, given, frozenset(key for key, _ in flatten(self.model_dump(exclude_defaults=True))))

    def with_env(self, env: EnvConfig) -> "Config":
        """The config as it holds for one environment of a mix."""
        return self.model_copy(update={"env": env})

    @property
    def held_out_split(self) -> str:
        """The split to evaluate on."""
        return self.eval.split or ("valid_seen" if self.env.name == "alfworld" else "test")

    @property
    def thinks(self) -> bool:
        """Whether a reply in tags must reason before it acts."""
        return not self.rollout.constrained and self.env.template_args.get("enable_thinking") is not False

    @property
    def transfer(self) -> str:
        """How weights reach the engines: `rollout.transfer`, with `auto` resolved."""
        return self._transfers()[0] if self.rollout.transfer == "auto" else self.rollout.transfer

    def _transfers(self) -> list[str]:
        """The ways by which weights can reach the engines, best first. NCCL cannot join two ranks on one GPU."""
        on_gpus = self.rollout.engine == "vllm" and self.rollout.gpus and self.learner.gpus and self.run.ray
        if on_gpus and self.run.shared_gpu:
            return ["ipc", "objects"]
        apart = self.rollout.gpus >= 1 or (self.learner.gpus >= 1 and self.rollout.worker_range[1] == 1)
        return ["nccl", "objects"] if on_gpus and apart else ["objects"]

    @model_validator(mode="after")
    def _hardware_agrees(self) -> Self:
        if self.transfer not in self._transfers():
            raise ValueError(
                f"rollout.transfer={self.transfer} needs vLLM and the learner on GPUs: one, with run.shared_gpu, for "
                "ipc, and separate ones for nccl"
            )
        shares = (self.rollout.gpus, self.learner.gpus, self.estimator.gpus)
        alone = self.rollout.worker_range[1] == self.learner.ranks == 1
        paired = self.rollout.worker_range == (self.learner.ranks,) * 2
        if self.run.shared_gpu and not (paired and all(shares[:2]) and sum(shares) <= 1 + 1e-9):
            raise ValueError(
                "run.shared_gpu needs as many rollout.workers as learner.ranks, and fractions in rollout.gpus and "
                "learner.gpus that, with estimator.gpus, add up to at most 1"
            )
        if self.learner.ranks > 1 and self.learner.gpus % 1 and not self.run.shared_gpu:
            raise ValueError("with learner.ranks above 1, each rank needs a GPU of its own; set learner.gpus=1")
        if not self.run.ray and not alone:
            raise ValueError("run.ray=false is one process; set rollout.workers=1 and learner.ranks=1")
        if self.rollout.staleness and (self.run.shared_gpu or not self.run.ray):
            raise ValueError("rollout.staleness plays during the update, which needs Ray and no run.shared_gpu")
        return self

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        if self.model.name == TINY and not (self.warmstart.steps or self.warmstart.data):
            raise ValueError(
                "model.name=tiny is built by the warm start; set warmstart.steps above 0, or name another model"
            )
        if self.rollout.engine == "vllm" and max(self.rollout.temperature, self.eval.temperature) > 2:
            raise ValueError("vLLM takes no temperature above 2; lower rollout.temperature or eval.temperature")
        if self.rollout.constrained and any(env.reply == "tools" or env.reward for env in self.env.members().values()):
            raise ValueError("env.reply=tools and env.reward need free text; set rollout.constrained=false")
        if self.eval.every and self.held_out_split == self.env.split:
            raise ValueError(f"eval.split and env.split are both {self.env.split!r}; evaluate on a held-out split")
        if self.eval.patience and not self.eval.every:
            raise ValueError("eval.patience counts evaluations, and eval.every=0 turns them off. Remove one of them")
        return self
