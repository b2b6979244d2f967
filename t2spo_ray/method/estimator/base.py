"""What the two kinds of memory share: the features, the regressor, and the files of a checkpoint."""

import json
from abc import ABC, abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import safetensors.numpy

from t2spo_ray.config import EstimatorConfig
from t2spo_ray.method.estimator.features import Features
from t2spo_ray.method.estimator.regressors import load_regressor
from t2spo_ray.method.estimator.snapshot import Snapshot
from t2spo_ray.method.estimator.words import WordCounts
from t2spo_ray.modeling.hub import fetch_encoder, loading
from t2spo_ray.types import Episode, Estimates, Metrics

if TYPE_CHECKING:
    from t2spo_ray.method.estimator.encoder import Encoder

Arrays = dict[str, np.ndarray]


class BaseMemory(ABC):
    """The estimator across rounds: it scores a batch with what was known before it, and then learns from it."""

    def __init__(self, config: EstimatorConfig, device: str, *, for_prior: bool) -> None:
        encoded = config.uses_encoder(for_prior=for_prior)
        self._config = config.model_copy(update={"features": "encoder" if encoded else "words"})
        self._regressor = load_regressor(config, device)
        self.encoder: Encoder | None = None
        if encoded:
            from t2spo_ray.method.estimator import encoder

            self.encoder = encoder.Encoder(fetch_encoder(config).folder, config.encoder_cache, device)
        self._features: Features = self.encoder or WordCounts()
        self._snapshot: Snapshot | None = None
        self.report: Metrics = {}
        """About the last batch: the estimator's skill and gate, and the history after it."""
        self._load(None)

    @abstractmethod
    def score(self, episodes: list[Episode]) -> Estimates:
        """The estimates for a whole batch, which then enters the history for the batches that follow."""

    @abstractmethod
    def seed(self, episodes: list[Episode]) -> None:
        """Admit episodes to the history without scoring them."""

    @abstractmethod
    def snapshot(self) -> Snapshot | None:
        """The frozen snapshot of the history, or None while that is too small.

        It is built on the first call, so calling this early takes its cost off the next batch.
        """

    def mark(self) -> Arrays:
        """The history and the audit as they are now. Nothing is copied, since their arrays are only ever replaced."""
        return self._arrays()

    def go_back(self, mark: Arrays) -> None:
        """Forget the batches since `mark` was called."""
        self._snapshot = None
        self._load(mark)

    def save(self, folder: Path) -> None:
        """Write the history, the audit and the encoder's cache. The next snapshot is a function of these."""
        arrays = self._arrays()
        if self.encoder:
            texts, arrays["embeddings"] = self.encoder.cached()
            (folder / "texts.json").write_text(json.dumps({"texts": texts, "encoded": self.encoder.encoded}))
        arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
        safetensors.numpy.save_file(arrays, folder / "arrays.safetensors")

    def restore(self, folder: Path | None) -> None:
        """Read what `save` wrote, or with no folder forget everything."""
        self._snapshot = None
        if folder is None:
            self._load(None)
            if self.encoder:
                self.encoder.restore([], np.empty(0, np.float32), 0)
            return
        with loading("run.dir", folder):
            self._load(arrays := safetensors.numpy.load_file(folder / "arrays.safetensors"))
            if self.encoder:
                cache = json.loads((folder / "texts.json").read_bytes())
                self.encoder.restore(cache["texts"], arrays["embeddings"], cache["encoded"])

    @abstractmethod
    def _arrays(self) -> Arrays:
        """The history and the audit."""

    @abstractmethod
    def _load(self, arrays: Arrays | None) -> None:
        """Replace the history and the audit with what `_arrays` returned, or with empty ones."""
