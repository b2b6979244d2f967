"""The estimator's audit, the gates, the reasons for no credit, and credit for a user's own episodes."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from t2spo_ray import Trajectory, make_algorithm
from t2spo_ray.config import CreditConfig
from t2spo_ray.method.estimator.audit import NO_ERRORS, audited
from t2spo_ray.method.estimator.history import History
from t2spo_ray.method.t2spo import score_episodes
from t2spo_ray.monitoring.metrics import warnings
from t2spo_ray.prompt import NO_PROMPT
from t2spo_ray.types import CutOff
from tests.helpers import BARE, distances, episode
from tests.t2spo_ray.method.estimator.test_memory import settings

DOORS = [episode(length) for length in (3, 5, 8, 9) * 4]


def test_the_audit_by_hand():
    """Labels 3 2 1, 3 2 1 and 1: the median is 2, and by step 3, 2 and 1. Step 7 is nearest to step 2."""
    support = History(99).admit(
        [episode(3), episode(3), episode(1)], np.array([[step, 1.0] for step in (0, 1, 2, 0, 1, 2, 0)])
    )
    record, report = audited(
        NO_ERRORS, support, np.array([[0, 2], [7, 2], [1, 2]]), np.array([4, 1, np.nan]), np.array([5, 1, 9])
    )
    assert report == {"error": 0.5, "error_constant": 2, "error_step_only": 1, "skill": 0.5, "skill_labels": 2}
    assert audited(record, support, np.zeros((0, 2)), np.zeros(0), np.zeros(0))[1] == {"skill": 0.5, "skill_labels": 2}


def test_the_skill_gate_scales_credit_and_shuts_when_the_estimator_misleads(tmp_path):
    plain, gated = (distances(settings(), CreditConfig(gate_by=gate)) for gate in ("constant", "skill"))
    for memory in (plain, gated):
        memory.seed(DOORS)
    batch = [episode(7, round=2), episode(4, round=2)]
    assert gated.score(batch).credit == pytest.approx(plain.score(batch).credit * gated.metrics["skill"])
    assert 0.3 < gated.metrics["gate"] < 1
    gated.save(tmp_path)
    plain.restore(tmp_path)

    backwards = [episode(9, round=3, seen=[f"You see {at + 1} doors." for at in range(10)])] * 12
    scores, _ = gated.score(backwards), plain.score(backwards)
    assert plain.metrics["skill"] == gated.metrics["skill"] < 0
    assert (scores.credit.any(), "gated" in scores.note) == (False, True)
    assert "estimator/skill" in warnings({f"estimator/{key}": value for key, value in gated.metrics.items()})


def test_knn_by_hand_and_ppos_credit_at_a_cut_off():
    memory = distances(settings(name="knn", neighbours=1), BARE)
    memory.seed([episode(8)] * 2)
    cut = episode(2, "truncated", seen=[f"You see {left} doors." for left in (8, 7, 6)])
    assert memory.score([cut]).credit == pytest.approx([2**0.5, 0])
    scores = memory.score([replace(cut, cut_off=CutOff(("task 0", "You see 6 doors."), NO_PROMPT))])
    assert (scores.distance.tolist(), scores.credit) == ([8, 7], pytest.approx([1, 1]))


def test_every_step_without_credit_has_its_reason():
    batch = [episode(4, "failure", seen=[*"aabcd"]), episode(2, "truncated"), episode(1)]
    scores = score_episodes(batch, np.array([9, 8, 8, 2, np.nan, 3, 0.1]), CreditConfig(clip=1))
    assert scores.note.tolist() == ["unchanged", "no_drop", "clipped", "failure", "no_prediction", "cut_off", ""]


def test_a_users_own_episodes_get_credit():
    def walk(*places, ending="success"):
        return Trajectory("Get home.", [f"{at} blocks to go." for at in places], ["walk"] * (len(places) - 1), ending)

    bare = make_algorithm("t2spo", ["estimator.min_support=16", "credit.weight=1", "credit.gate_by=constant"])

    def credit(batch):
        outcomes = make_algorithm("grpo").advantages(batch)
        return [whole - outcome for whole, outcome in zip(bare.advantages(batch), outcomes, strict=True)]

    assert not np.concatenate(credit([walk(*range(far, -1, -1)) for far in (3, 5, 7) * 6])).any()
    home, astray = credit([walk(2, 1, 0), walk(2, 7, 6, ending="truncated")])
    assert home.min() > 0 > astray[0]
    assert credit([]) == []
    with pytest.raises(ValueError, match="one more observation"):
        Trajectory("", ["a"], ["b"], "success")
    with pytest.raises(ValueError, match="same number of texts"):
        credit([replace(walk(1, 0), states=[["one"]])])


@pytest.mark.slow
def test_the_method_imports_no_ray():
    code = "import sys; import t2spo_ray.method.estimator.tabpfn_regressor; sys.exit('ray' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_skill_gate_stays_shut_for_an_estimator_that_knows_only_the_step():
    memory, alike = (
        distances(settings(), CreditConfig(gate_by="skill")),
        [episode(n, seen=["a", "b"] * 5 + ["c"]) for n in (9, 10, 10)],
    )
    memory.seed(alike * 4)
    assert not memory.score(alike).credit.any()
    assert memory.metrics["error"] < memory.metrics["error_constant"] / 2
