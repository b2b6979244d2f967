import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.commands import ROOT, STARTUP, environment

VERL = Path(sys.prefix, "verl")
"""Where scripts/test puts it, since it asks for other versions of some of our dependencies."""


@pytest.mark.skipif(not VERL.is_dir(), reason="verl is not installed; scripts/test does that")
def test_each_reply_in_verls_batch_gets_its_steps_advantage(tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "tests.examples.verl_batch", tmp_path],
        env=environment(PYTHONPATH=os.pathsep.join(map(str, [ROOT, STARTUP, VERL]))),
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr[-4000:]
