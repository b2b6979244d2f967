import shutil

import pytest

from tests.commands import HALLWAY, ROOT, t2spo


@pytest.fixture(scope="session")
def hallway(tmp_path_factory):
    """The example environment, trained from a working folder that has an `envs` and a `configs` of its own."""
    folder = tmp_path_factory.mktemp("hallway")
    for name in ("envs", "configs"):
        (folder / name).mkdir()
    shutil.copy(ROOT / "examples/hallway.py", folder / "envs")
    (folder / "configs/mine.yaml").write_text("extends: quickstart\nenv.name: envs/hallway.py\n")
    result = t2spo("train", "configs/mine.yaml", *HALLWAY, "run.dir=run", cwd=folder)
    assert result.returncode == 0, result.stderr
    return folder / "run"
