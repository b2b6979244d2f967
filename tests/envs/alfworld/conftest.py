import importlib.util
import json
import tarfile
from pathlib import Path

import pytest

from envs.alfworld import AlfWorld
from envs.alfworld.pool import shared_pool

SAMPLE = Path(__file__).resolve().parents[4] / "shared" / "data" / "alfworld"


@pytest.fixture(scope="session")
def sample():
    if not (SAMPLE / "games.tar.xz").is_file():
        pytest.skip(f"the sample of real ALFWorld games is not at {SAMPLE}")
    return SAMPLE


@pytest.fixture(scope="session")
def data(sample, tmp_path_factory):
    """Real games: the current wording under json_2.1.1, and the old one under legacy."""
    folder = tmp_path_factory.mktemp("alfworld")
    with tarfile.open(sample / "games.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="session")
def package():
    """The folder of the real alfworld package."""
    if (spec := importlib.util.find_spec("alfworld")) is None or spec.origin is None:
        pytest.skip("the alfworld package is not installed; it comes with the textworld extra")
    yield Path(spec.origin).parent
    shared_pool.cache_clear()


@pytest.fixture(params=["native", "textworld"])
def engine(request):
    if request.param == "textworld":
        request.getfixturevalue("package")
    return request.param


@pytest.fixture
def document(data):
    """The contents of one real game file."""
    task = AlfWorld(data).tasks("train")[0]
    return json.loads((data / "json_2.1.1" / task / "game.tw-pddl").read_text())


@pytest.fixture
def install(tmp_path):
    """Writes a game file, given as a document or as bytes, into the data folder `tmp_path`."""

    def write(content, task="train/task/trial"):
        path = tmp_path / task / "game.tw-pddl"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return path

    return write
