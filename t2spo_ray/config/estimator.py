"""The `estimator` section."""

from typing import Literal, Self

from pydantic import Field, model_validator

from t2spo_ray.config.base import Resources

StateField = Literal["task", "deeds", "window", "observation"]


class EstimatorConfig(Resources):
    """The in-context estimator: its features, its history and its regressor."""

    name: Literal["tabpfn", "knn"] = "tabpfn"
    """The regressor: a frozen TabPFN, or the mean label of the nearest rows."""
    neighbours: int = Field(16, ge=1)
    """k, for `knn`."""
    checkpoint: str = "mini-pfn"
    """`mini-pfn` (ours, small), `tabpfn-v2` (Prior Labs', whose [licence](method.md#the-checkpoint) can bind your
    model's name), a file, or `hf://OWNER/REPO@COMMIT/FILE`."""
    sha256: str | None = Field(None, pattern="^[0-9a-fA-F]{64}$")
    """The checkpoint's hash. Required with `hf://`; the two named checkpoints have theirs built in."""
    ensemble: int | None = Field(None, ge=1)
    """TabPFN's `n_estimators`. Unset: the checkpoint's own."""
    features: Literal["auto", "encoder", "words"] = "auto"
    """Embeddings of `state_fields`, or counts of the task's words. `auto`: words only for `t2spo-graph`."""
    encoder: str = "sentence-transformers/all-MiniLM-L6-v2"
    """The frozen sentence-transformers model, by name or folder."""
    encoder_revision: str | None = None
    """A branch, tag or commit of the encoder."""
    state_fields: tuple[StateField, ...] = Field(("task", "deeds", "observation"), min_length=1)
    """The texts that describe a state, each encoded on its own."""
    history_rows: int = Field(4096, ge=2)
    """The bound on the history."""
    min_support: int = Field(256, ge=2)
    """Labelled states that the history needs before the estimator predicts."""
    seed_episodes: str | None = None
    """A run folder, or a file of recorded episodes, whose training successes start the history."""
    svd_dims: int = Field(32, ge=1)
    """Components kept."""

    def uses_encoder(self, *, for_prior: bool) -> bool:
        """Whether the features are the encoder's: `features`, with `auto` resolved."""
        return not for_prior if self.features == "auto" else self.features == "encoder"

    @model_validator(mode="after")
    def _support_is_reachable(self) -> Self:
        if self.min_support > self.history_rows:
            raise ValueError(
                f"estimator.min_support ({self.min_support}) is above estimator.history_rows ({self.history_rows}), "
                "so credit would never start; lower the first or raise the second"
            )
        return self
