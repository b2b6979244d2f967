"""TabPFN, loaded once from a verified file."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from tabpfn import TabPFNRegressor
from tabpfn.base import ModelSpecs
from tabpfn.model_loading import load_model

from t2spo_ray.method.estimator.checkpoint import KEY
from t2spo_ray.modeling.hub import loading
from t2spo_ray.types import Floats

INFERENCE = {
    # A column that hashes each row would turn a rounding error in a query into another prediction.
    "FINGERPRINT_FEATURE": False,
    # Early on the round column has few values. As a category, the query's round would be an unknown one.
    "MIN_UNIQUE_FOR_NUMERICAL_FEATURES": 1,
    # This limit is about speed alone. Those on the rows and columns that a checkpoint was trained for stay in force.
    "MAX_CPU_SAMPLES": 1 << 30,
}


class TabPFN:
    """A frozen TabPFN as the regressor.

    `tabpfn` gets the model in memory, never a path, so its download and licence prompt are out of reach.
    """

    def __init__(self, checkpoint: Path, ensemble: int | None = None, device: str = "cpu") -> None:
        # tabpfn follows links and then goes by the suffix, which a file in the hub's cache does not have.
        with loading(KEY, checkpoint), TemporaryDirectory() as folder:
            copy = Path(shutil.copy(checkpoint, folder))
            model, criterion, architecture, inference = load_model(path=copy, estimator_type="regressor")
        self._specs = ModelSpecs(model, architecture, inference, criterion)
        self.max_rows = inference.MAX_NUMBER_OF_SAMPLES
        self.max_columns = inference.MAX_NUMBER_OF_FEATURES
        self._ensemble = ensemble
        self._device = device

    def condition(self, features: Floats, labels: Floats) -> TabPFNRegressor:
        """The frozen model, prompted with these rows. No weight changes."""
        return TabPFNRegressor(
            model_path=self._specs,
            n_estimators=self._ensemble or "auto",
            device=self._device,
            fit_mode="fit_with_cache",
            # Credit is a difference of predictions, which half precision or an int8 cache would blur.
            inference_precision=torch.float32,
            kv_cache_precision="auto",
            inference_config=INFERENCE,
        ).fit(features, labels)
