"""The `run` and `wandb` sections."""

from typing import Literal, Self

from pydantic import Field, model_validator

from t2spo_ray.config.base import Section


class RunConfig(Section):
    """The run's folder, length, seed and checkpoints."""

    dir: str | None = None
    """The run folder: a path or `s3://BUCKET/FOLDER`, new or empty unless resumed. Unset: `runs/<date>-<time>-<id>`."""
    resume: bool = False
    """Go on from the last checkpoint in `run.dir`. If no run is there yet, start one."""
    accept_changes: tuple[str, ...] = ()
    """Keys whose change a resume would refuse, and that you know to be harmless."""
    warmstart_from: str | None = None
    """Another run's folder, whose warm start is copied in place of training one. Its settings must be the same."""
    rounds: int = Field(150, ge=0)
    """Rounds of rollout and update."""
    seed: int = Field(0, ge=0, lt=2**32)
    """Seeds the task order, sampling, the warm start and the learner."""
    checkpoint_every: int = Field(25, ge=1)
    """Rounds between checkpoints. The last round always gets one."""
    save_best: bool = True
    """Also save a checkpoint whenever an evaluation is the best so far."""
    keep_checkpoints: int | None = Field(2, ge=1)
    """How many of the newest checkpoints to keep, beside the one with the best held-out result; `null` keeps all."""
    recoveries: int = Field(5, ge=0)
    """How often the run goes back to its checkpoint, after losing the learner or memory, without getting further."""
    ray: bool = True
    """Off, one process does everything, with one engine and one rank: for a debugger, or many small runs."""
    shared_gpu: bool = False
    """Colocate: put a rollout worker and a learner rank on each GPU. vLLM sleeps while the learner works."""
    tensorboard: bool = False
    """Also log the metrics to `tensorboard/` in the run folder. It needs the `tensorboard` extra."""
    episode_chars: int = Field(2000, ge=0)
    """The most characters of the episode that is printed at the start and at each evaluation. 0 prints none."""

    @model_validator(mode="after")
    def _resume_has_a_folder(self) -> Self:
        if self.resume and not self.dir:
            raise ValueError("run.resume needs run.dir, the folder of the run to go on with")
        return self


class WandbConfig(Section):
    """Logging to Weights & Biases."""

    mode: Literal["auto", "online", "offline", "disabled"] = "auto"
    """`auto` follows `WANDB_MODE` if set, and is otherwise online with a key and offline without."""
    project: str = "t2spo"
    """The wandb project."""
    entity: str | None = None
    """The wandb team or user."""
    name: str | None = None
    """The run's name. Unset: the run folder's."""
    episodes: int = Field(4, ge=0)
    """Whole episodes in each round's table."""
