"""What the estimators share: the features, the regressor, and the files of a checkpoint."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path

import numpy as np
import safetensors.numpy

from t2spo_ray.config import EstimatorConfig
from t2spo_ray.method.algorithm import one_for_each_step
from t2spo_ray.method.estimator.encoder import Encoder
from t2spo_ray.method.estimator.features import Features
from t2spo_ray.method.estimator.regressors import load_regressor
from t2spo_ray.method.estimator.snapshot import Snapshot
from t2spo_ray.method.estimator.words import WordCounts
from t2spo_ray.modeling.hub import fetch_encoder, loading
from t2spo_ray.types import Batch, Episode, Estimates, Floats, Metrics

Arrays = dict[str, np.ndarray]
Labeller = Callable[[Batch], Floats]
"""An algorithm's `history_labels`."""


class Estimator(ABC):
    """A history and its frozen snapshot. It scores a batch with what was known before, and then learns from it."""

    def __init__(self, config: EstimatorConfig, labeller: Labeller, device: str, *, for_prior: bool) -> None:
        encoded = config.uses_encoder(for_prior=for_prior)
        self._config = config.model_copy(update={"features": "encoder" if encoded else "words"})
        self._labeller = labeller
        self._regressor = load_regressor(config, device)
        self.encoder = Encoder(fetch_encoder(config).folder, device) if encoded else None
        self._features: Features = self.encoder or WordCounts()
        self._snapshot: Snapshot | None = None
        self.metrics: Metrics = {}
        """Those of the last batch, which are logged under `estimator/`."""
        self.load_state(None)

    @abstractmethod
    def score(self, episodes: list[Episode]) -> Estimates:
        """The estimates for a whole batch, which then enters the history."""

    @abstractmethod
    def seed(self, episodes: list[Episode]) -> None:
        """Admit episodes to the history without scoring them."""

    @abstractmethod
    def snapshot(self) -> Snapshot | None:
        """The frozen snapshot of the history, or None while that is too small. It is built on the first call."""

    @abstractmethod
    def state(self) -> Arrays:
        """The history, and the record of the predictions' errors. Later batches do not change these arrays."""

    @abstractmethod
    def load_state(self, arrays: Arrays | None) -> None:
        """Go back to what `state` returned, or with None to an empty history."""

    def save(self, folder: Path) -> None:
        """Write the state and the encoder's cache. The next snapshot is a function of these."""
        arrays = self.state()
        if self.encoder:
            texts, arrays["embeddings"] = self.encoder.cached()
            (folder / "texts.json").write_text(json.dumps({"texts": texts, "encoded": self.encoder.encoded}))
        arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
        safetensors.numpy.save_file(arrays, folder / "arrays.safetensors")

    def restore(self, folder: Path) -> None:
        """Read what `save` wrote."""
        with loading("run.dir", folder):
            arrays = safetensors.numpy.load_file(folder / "arrays.safetensors")
            self.load_state(arrays)
            if self.encoder:
                cache = json.loads((folder / "texts.json").read_bytes())
                self.encoder.restore(cache["texts"], arrays["embeddings"], cache["encoded"])

    def _labels(self, episodes: list[Episode], estimates: Estimates) -> Floats:
        batch = Batch(episodes, estimates)
        return one_for_each_step(self._labeller(batch), batch, "history_labels")
