"""The `estimator` section."""

from typing import Literal, Self

from pydantic import Field, model_validator

from t2spo_ray.config.base import Resources
from t2spo_ray.errors import ConfigError

StateField = Literal["task", "deeds", "window", "observation"]


class EstimatorConfig(Resources):
    """The in-context estimator: its features, its history and its regressor."""

    name: Literal["auto", "ridge", "trees", "tabpfn", "knn"] = "auto"
    """The regressor: ridge regression, extra trees, a frozen TabPFN, or the mean label of the nearest rows. `auto`:
    `ridge` for `t2spo-gae` and `t2spo-graph`, and else `tabpfn`."""
    neighbours: int = Field(16, ge=1)
    """k, for `knn`."""
    checkpoint: str = "mini-pfn"
    """`mini-pfn` (ours, small), `tabpfn-v2` (Prior Labs', whose [licence](method.md#the-checkpoint) can bind your
    model's name), a file, or `hf://OWNER/REPO@COMMIT/FILE`."""
    sha256: str | None = Field(None, pattern="^[0-9a-fA-F]{64}$")
    """The checkpoint's hash. Required with `hf://`; the two named checkpoints have theirs built in."""
    ensemble: int | None = Field(None, ge=1)
    """TabPFN's `n_estimators`. Unset: the checkpoint's own."""
    features: Literal["auto", "hidden", "words", "encoder"] = "auto"
    """[A state's row](method.md#features): its words and the policy's hidden states, its words alone, or embeddings
    of `state_fields`. `auto`: `hidden` for `t2spo-gae` and `t2spo-graph`; else `encoder`."""
    encoder: str = "sentence-transformers/all-MiniLM-L6-v2"
    """The frozen sentence-transformers model, by name or folder."""
    encoder_revision: str | None = None
    """A branch, tag or commit of the encoder."""
    state_fields: tuple[StateField, ...] = Field(("task", "deeds", "observation"), min_length=1)
    """The texts that describe a state, each encoded on its own."""
    history_rows: int | None = Field(None, ge=2)
    """The bound on the history. Unset: 16,384 for `ridge` and `trees`, and else 4,096."""
    min_support: int = Field(64, ge=2)
    """Labelled states that the history needs before the estimator predicts."""
    seed_episodes: str | None = None
    """A run folder, or a file of recorded episodes, whose training successes start the history."""
    svd_dims: int = Field(32, ge=1)
    """Components kept of the encoder's embeddings."""

    @property
    def capacity(self) -> int:
        """`history_rows`, or its default. An episode's steps share its luck, so values need many rows."""
        return self.history_rows or (16384 if self.name in ("ridge", "trees") else 4096)

    def resolved(self, *, for_values: bool) -> Self:
        """These settings without `auto`: for an estimator of state values, or for T2SPO's of distances."""
        chosen = {"name": "ridge", "features": "hidden"} if for_values else {"name": "tabpfn", "features": "encoder"}
        filled = self.model_copy(update={key: each for key, each in chosen.items() if getattr(self, key) == "auto"})
        return filled._support_is_reachable()  # type: ignore[operator]

    def ignored_keys(self) -> dict[str, str]:
        """The keys that these resolved settings never read, each with the setting under which it would be read."""
        needed = {
            "name=tabpfn": () if self.name == "tabpfn" else ("checkpoint", "sha256", "ensemble"),
            "name=knn": () if self.name == "knn" else ("neighbours",),
            "features=encoder": () if self.features == "encoder" else ("encoder", "encoder_revision", "svd_dims"),
        }
        return {f"estimator.{key}": f"estimator.{setting}" for setting, keys in needed.items() for key in keys}

    @model_validator(mode="after")
    def _support_is_reachable(self) -> Self:
        if (self.history_rows or self.name != "auto") and self.min_support > self.capacity:
            raise ConfigError(
                f"estimator.min_support ({self.min_support}) is above estimator.history_rows ({self.capacity}), "
                "so credit would never start; lower the first or raise the second"
            )
        return self
