"""The `algorithm` and `credit` sections."""

from typing import Any, Literal

from pydantic import Field, field_validator, model_validator

from t2spo_ray.config.base import Section, names_a_function
from t2spo_ray.config.teacher import DISTILL


class GigpoConfig(Section):
    """GiGPO's step advantage."""

    weight: float = Field(1.0, ge=0)
    """The weight of the step advantage."""
    gamma: float = Field(0.95, ge=0, le=1)
    """The discount on a step's return."""
    normalize: bool = True
    """Divide the step advantage by its deviation."""


class PpoConfig(Section):
    """PPO's critic and GAE."""

    gamma: float = Field(0.95, ge=0, le=1)
    """The discount from one turn to the next."""
    lam: float = Field(0.95, ge=0, le=1)
    """GAE's lambda."""
    critic_lr: float = Field(1e-5, gt=0)
    """The critic's learning rate."""
    value_clip: float = Field(0.5, gt=0)
    """The clip range of the value loss."""


class AlgorithmConfig(Section):
    """The advantage and the policy loss."""

    name: str = "t2spo-gae"
    """A [built-in algorithm](method.md), or your own as `FILE.py:CLASS` or `FILE.py:FUNCTION`."""
    options: dict[str, Any] = Field({})
    """The algorithm's own settings."""
    feedback: Literal["success", "score"] = "score"
    """What is learned from: the rewards, or success alone."""
    success_reward: float = Field(10.0, gt=0, le=1e9)
    """The outcome of a success, or of a score of 1."""
    malformed_penalty: float = Field(0.1, ge=0, le=1e9)
    """What a malformed reply costs its step, before normalization. 0 turns it off."""
    normalize_over: Literal["episodes", "steps"] = "episodes"
    """What a group's mean and deviation are taken over. `steps` is verl-agent's choice."""
    loss_mean: Literal["tokens", "steps", "episodes", "constant"] = "tokens"
    """What weighs the same in a mini-batch's loss: each token, step or episode. `constant` is Dr. GRPO's: a sum over
    tokens, divided by `rollout.max_reply_tokens` for each step. With a critic it is always each step."""
    loss: str = "ppo"
    """The [policy loss](method.md#the-loss): `ppo`, `gspo`, `cispo`, or your own as `FILE.py:FUNCTION`."""
    clip: float = Field(0.2, gt=0, lt=1)
    """The ratio is clipped below at `1 - clip`."""
    clip_high: float | None = Field(None, gt=0)
    """The ratio is clipped above at `1 + clip_high`. Unset: `clip`."""
    dual_clip: float | None = Field(3.0, gt=1)
    """The cap on the ratio where the advantage is negative; `null` for none."""
    kl: float = Field(0.01, ge=0)
    """The weight of the k3 KL to the starting policy. With 0 no reference is kept. For `distill` the default is 0."""
    entropy: float = Field(0.001, ge=0)
    """The weight of the entropy bonus. For `distill` the default is 0."""
    importance_cap: float = Field(2.0, ge=1)
    """The bound on the importance weight, which corrects for the engine's arithmetic and for off-policy steps."""
    gigpo: GigpoConfig = GigpoConfig()
    ppo: PpoConfig = PpoConfig()

    @model_validator(mode="before")
    @classmethod
    def _distill_has_no_other_terms(cls, given: Any) -> Any:
        return {"kl": 0, "entropy": 0} | given if isinstance(given, dict) and given.get("name") == DISTILL else given

    @field_validator("loss")
    @classmethod
    def _check_loss(cls, loss: str) -> str:
        if loss not in ("ppo", "gspo", "cispo") and not names_a_function(loss):
            raise ValueError("use ppo, gspo, cispo or FILE.py:FUNCTION")
        return loss

    @property
    def ratio_range(self) -> tuple[float, float]:
        """The lowest and the highest ratio that is not clipped."""
        return 1 - self.clip, 1 + (self.clip_high or self.clip)


class CreditConfig(Section):
    """The terms of T2SPO's credit formula, for `t2spo`, `t2spo-ppo` and your own algorithms that read its credit."""

    weight: float = Field(0.1, ge=0)
    """For `t2spo`: `w`. With 0 the update is plain GRPO."""
    gamma: float = Field(1.0, ge=0, le=1)
    """For `t2spo`: the discount on the next state's distance."""
    clip: float = Field(3.0, gt=0)
    """For `t2spo`: `C`, the bound on normalized credit."""
    gate: float = Field(1.0, ge=0, le=1)
    """For `t2spo`: `g`, a constant gate."""
    gate_by: Literal["constant", "skill"] = "skill"
    """For `t2spo`: with `skill`, the gate is multiplied by the estimator's measured skill."""
