import subprocess
import sys

import pytest

from tests.commands import environment

ASK = "from t2spo_ray.config import WandbConfig; "
ASK += "from t2spo_ray.monitoring.wandb_log import wandb_mode as mode; print(mode(WandbConfig()))"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("key", "said"), [("a" * 40 + "\n", "online"), ("no key!", "ConfigError: wandb refuses the key")]
)
def test_a_key_with_a_newline_works_and_a_wrong_one_is_named(key, said):
    result = subprocess.run(
        [sys.executable, "-c", ASK], env=environment(WANDB_API_KEY=key), capture_output=True, text=True
    )
    assert said in result.stdout + result.stderr
