import pytest

from tests.commands import HALLWAY, ROOT, t2spo


@pytest.fixture(scope="session")
def hallway(tmp_path_factory):
    """The example environment, trained from a working folder whose own packages have the names of ours."""
    folder = tmp_path_factory.mktemp("hallway")
    (folder / "configs").mkdir()
    for name in ("envs", "actors", "utils"):
        (folder / name).mkdir(exist_ok=True)
        (folder / name / "__init__.py").touch()
        (folder / name / "mine.py").write_text("ROOMS = 6")
    imports = "".join(f"from {name}.mine import ROOMS\n" for name in ("envs", "actors", "utils"))
    (folder / "envs/hallway.py").write_text(imports + (ROOT / "examples/hallway.py").read_text())
    (folder / "configs/mine.yaml").write_text("extends: quickstart\nenv.name: envs/hallway.py\n")
    result = t2spo("train", "configs/mine.yaml", *HALLWAY, "run.dir=run", cwd=folder)
    assert result.returncode == 0, result.stderr
    return folder / "run"
