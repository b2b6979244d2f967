"""Downloads the models that the tests use, so that they can then run with no network: python -m tests.models"""

from t2spo_ray.config import EstimatorConfig
from t2spo_ray.modeling.hub import fetch_encoder

if __name__ == "__main__":
    print(fetch_encoder(EstimatorConfig()).folder)
