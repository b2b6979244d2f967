import shutil
from dataclasses import asdict, replace

import numpy as np
import pyarrow.parquet as pq
import pytest

from actors.driver.manifest import pin_models
from t2spo_ray.errors import ConfigError, DataError, ModelError
from t2spo_ray.modeling.policy import load_policy
from t2spo_ray.prompt import Prompt
from t2spo_ray.runs.episode_file import FORMAT_KEY, encode_steps, read_episodes, step_table
from t2spo_ray.types import CutOff, Estimates
from tests.helpers import episode, small, steps


def test_episodes_come_back_whole(played, tmp_path):
    episodes = [*played, episode(2, "failure", group=99, seen=["<b>\x00\n", "é", "=1+1"], malformed=[1])]
    episodes += [
        replace(episode(1, "truncated", group=100), cut_off=CutOff(("a", "b"), Prompt(np.array([4], np.int32))))
    ]
    values = np.random.default_rng(0).normal(size=len(steps(episodes)))
    scores = Estimates(np.where(values > 1, np.nan, values), values > 0, -values, np.where(values > 0, "", "gated"))
    (tmp_path / "file.parquet").write_bytes(encode_steps(step_table(episodes, scores)))
    again, rescored = read_episodes(tmp_path / "file.parquet")
    np.testing.assert_equal(
        [asdict(item) for item in (*again, rescored)], [asdict(item) for item in (*episodes, scores)]
    )


def test_a_damaged_or_newer_episode_file_is_refused(tmp_path):
    (path := tmp_path / "file.parquet").write_bytes(encode_steps(step_table([episode(1)])))
    pq.write_table(pq.read_table(path).replace_schema_metadata({FORMAT_KEY: b"99"}), path)
    with pytest.raises(DataError, match="format 99"):
        read_episodes(path)
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(DataError, match="cannot read"):
        read_episodes(path)


def test_a_model_folder_that_cannot_serve_is_named(policy, tmp_path):
    with pytest.raises(ModelError, match="there is no folder"):
        pin_models(small(f"model.name={tmp_path}/gone"), estimator=False)
    with pytest.raises(ModelError, match=r"lacks config\.json"):
        pin_models(small(f"model.name={tmp_path}"), estimator=False)
    with pytest.raises(ConfigError, match="has 4096 positions"):
        pin_models(small(f"model.name={policy}", "rollout.max_prompt_tokens=5000"), estimator=False)
    weights = shutil.copytree(policy, tmp_path / "cut") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1000])
    with pytest.raises(ModelError, match=r"model\.name: cannot load"):
        load_policy(weights.parent, "cpu")
