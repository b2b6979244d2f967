"""GiGPO's advantage plus T2SPO's credit: `t2spo train algorithm.name=examples/t2spo_gigpo.py:T2SPOGiGPO`."""

from t2spo_ray import Advantages, Batch, Needs
from t2spo_ray.method.gigpo import GiGPO


class T2SPOGiGPO(GiGPO):
    needs = Needs(estimator=True)

    def advantages(self, batch: Batch) -> Advantages:
        return Advantages(super().advantages(batch).per_step + batch.estimates.credit)
