"""The check that an engine samples from the policy that is being trained."""

from t2spo_ray.config import Config
from t2spo_ray.errors import ModelError

MAX_GAP = {"float32": 0.05, "bfloat16": 0.3}
"""By dtype, the largest mean log-probability difference that is accepted, in nats at temperature 1."""


def require_agreement(gap: float, config: Config, when: str) -> None:
    """Refuse a mean gap between an engine's log-probabilities and the learner's that rounding cannot explain."""
    limit = MAX_GAP[config.model.dtype] / min(1.0, config.rollout.temperature)
    if gap > limit:
        other = "rollout.engine=transformers" if config.transfer == "objects" else "rollout.transfer=objects"
        raise ModelError(
            f"{when}, the {config.rollout.engine} engine's log-probabilities were {gap:.2f} nats from the learner's "
            f"on average, where rounding in {config.model.dtype} stays under {limit:.2g}. Most likely some weights "
            f"sent by rollout.transfer={config.transfer} did not arrive, or the engine keeps this model's weights "
            f"under other names or computes it differently. docs/models.md lists the tested families. Try {other}"
        )
