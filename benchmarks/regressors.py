"""Replays a player's episodes through each regressor, and writes their table into docs/results.md.

python -m benchmarks.regressors
"""

from collections.abc import Sequence
from contextlib import nullcontext
from unittest.mock import patch

import numpy as np

from actors.driver.screening import learning_curve
from benchmarks.comparison import FIRST_TUNING_SEED, fill
from t2spo_ray.cli.rules import SUITE_SETTING
from t2spo_ray.config.loading import load_config
from t2spo_ray.method.estimator.features import State
from t2spo_ray.method.estimator.words import PHRASES, WordFeatures
from t2spo_ray.method.memory import Memory
from t2spo_ray.method.outcome import groups
from t2spo_ray.method.transitions import mean_among, numbered
from t2spo_ray.studies.suite import ENVIRONMENTS, SETS
from t2spo_ray.studies.tables import table
from t2spo_ray.types import Batch, Episode, Estimates, Floats, episode_lengths

SETTING = [*SUITE_SETTING, "run.rounds=16", "learner.lr=0.04", f"run.seed={FIRST_TUNING_SEED}"]
REGRESSORS = {"ridge": "ridge", "ridge, no phrases": "ridge", "extra trees": "trees", "mini-pfn": "tabpfn"}


def played(environment: str) -> list[list[Episode]]:
    """The rounds of the log-linear player under GRPO, which owe nothing to any regressor."""
    config = load_config(None, [*SETTING, "algorithm.name=grpo", f"env={{{ENVIRONMENTS[environment]}}}"])
    with patch.object(Memory, "credit", autospec=True, side_effect=Memory.credit) as credit:
        learning_curve(config, "log-linear")
    return [call.args[1] for call in credit.call_args_list]


def correlation(rounds: list[list[Episode]], regressor: str) -> float:
    """Of the predictions for each next round with its discounted returns, both less their group's mean."""
    rows = [] if regressor != "tabpfn" else ["estimator.history_rows=1024"]
    memory = Memory(load_config(None, ["estimator.features=words", f"estimator.name={regressor}", *rows]))
    pairs = []
    for episodes in rounds:
        returns = memory.algorithm.history_labels(Batch(episodes, Estimates.none(episodes)))
        if prior := memory.credit(episodes, {})[1].prior:
            group = np.repeat(numbered(groups(episodes)), episode_lengths(episodes))
            pairs.append([each - mean_among(each, group) for each in (prior.before, returns)])
    return float(np.corrcoef(np.hstack(pairs))[0, 1])


def main() -> None:
    whole = WordFeatures.rows

    def without_phrases(features: WordFeatures, states: Sequence[State]) -> Floats:
        rows = whole(features, states)
        rows[:, PHRASES] = 0
        return rows

    found: dict[str, list[float]] = {label: [] for label in REGRESSORS}
    for rounds in map(played, SETS["tuning"]):
        for label, regressor in REGRESSORS.items():
            with patch.object(WordFeatures, "rows", without_phrases) if "no phrases" in label else nullcontext():
                found[label].append(correlation(rounds, regressor))
        print(found, flush=True)
    rows = [[label, *(f"{each:.2f}" for each in [*values, np.mean(values)])] for label, values in found.items()]
    fill("regressors", table(["correlation", *SETS["tuning"], "mean"], rows))


if __name__ == "__main__":
    main()
