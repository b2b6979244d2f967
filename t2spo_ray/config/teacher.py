"""The `teacher` section."""

from pydantic import Field

from t2spo_ray.config.base import Section

DISTILL = "distill"
"""The value of `algorithm.name` that learns from the teacher alone."""


class TeacherConfig(Section):
    """On-policy distillation: each token's advantage gains `weight * (teacher_logprob - student_logprob)`."""

    name: str | None = None
    """A Hugging Face model with the policy's vocabulary, by name or folder, or a run folder. Unset: no teacher."""
    revision: str | None = None
    """A branch, tag or commit on the hub, or a run's round. Unset: the latest. The manifest records the one used."""
    weight: float = Field(1.0, ge=0)
    """The weight of the teacher's advantage beside the algorithm's. With 0 its KL is only logged."""
    fade_rounds: int | None = Field(None, ge=1)
    """The weight falls in equal steps, and is 0 after this many rounds. Unset: it stays."""
    steps_per_round: float | None = Field(None, gt=0)
    """A curriculum over depth: round `r` distils only an episode's first `ceil(r * this)` steps. Unset: all steps."""
