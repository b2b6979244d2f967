"""S3's lock and reads, against MinIO with the faults of other servers and of networks put in between."""

import io
import pickle
import secrets
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from botocore.awsrequest import AWSResponse
from botocore.httpsession import URLLib3Session
from botocore.response import StreamingBody
from urllib3 import HTTPResponse

from actors.workers import Job, LearnerActor
from t2spo_ray.errors import StorageError
from t2spo_ray.method.memory import Memory
from t2spo_ray.runs.folder import RunFolder
from t2spo_ray.runs.store import LOCK, open_store
from t2spo_ray.runs.store.s3 import _client
from t2spo_ray.types import ScoredBatch
from tests.helpers import small


@pytest.fixture
def store(s3):
    _client.cache_clear()
    yield open_store(f"{s3}/{secrets.token_hex(4)}")
    _client.cache_clear()


def refusing(condition):
    """Makes the server answer 412 to a PUT whose If-Match meets the condition."""

    def answer(request, **_):
        if (tag := request.headers.get("If-Match")) and condition(tag):
            body = io.BytesIO(b"<Error><Code>PreconditionFailed</Code></Error>")
            return AWSResponse(request.url, 412, {}, HTTPResponse(body, preload_content=False))
        return None

    _client().meta.events.register("before-send.s3.PutObject", answer)


def test_the_lock_works_where_a_quoted_etag_is_refused(store):
    refusing(lambda tag: b'"' in tag)
    with store.locked():
        taken = store.read(LOCK)
        store.write("file", b"content")
        assert store.read(LOCK) != taken
    assert store.names() == ["file"]


def test_a_refused_renewal_is_no_success(store):
    refusing(lambda _: True)
    with store.locked(), pytest.raises(StorageError, match="PreconditionFailed"):
        store.write("file", b"content")


def test_a_lost_reply_to_the_first_put_is_still_our_lock(store):
    def send_twice(request, **_):
        if "If-None-Match" in request.headers:
            assert URLLib3Session().send(request).status_code == 200
            request.reset_stream()

    _client().meta.events.register("before-send.s3.PutObject", send_twice)
    with store.locked():
        store.write("file", b"content")
    assert store.read("file") == b"content"


def test_a_cut_reply_is_asked_for_again(store):
    store.write("file", b"content")
    cuts = [1, 2]

    def cut(parsed, **_):
        if cuts:
            parsed["Body"] = StreamingBody(io.BytesIO(b"content"[: cuts.pop()]), 7)

    _client().meta.events.register("after-call.s3.GetObject", cut)
    assert (store.read("file"), cuts) == (b"content", [])


def test_an_actor_of_a_job_that_lost_its_lock_cannot_write(store):
    with store.locked():
        in_actor = pickle.loads(pickle.dumps(store))
        in_actor.write("file", b"ours")
        open_store(store.location).write(LOCK, b"another job")
        with pytest.raises(StorageError, match="another job took"):
            in_actor.write("file", b"late")
    assert store.read("file") == b"ours"


def test_a_reader_can_leave_the_optimizer_where_it_is(store):
    for name in ("round/model", "round/optimizer/moments"):
        store.write(name, b"")
    with store.reading("round", without=["optimizer"]) as folder:
        assert [path.name for path in folder.iterdir()] == ["model"]


def test_an_endpoint_without_a_scheme_is_named(store, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", "127.0.0.1:9")
    with pytest.raises(StorageError, match="AWS_ENDPOINT_URL as a whole URL"):
        store.names()


@pytest.mark.slow
def test_a_checkpoints_optimizer_never_touches_the_local_disk(store, policy, played, monkeypatch):
    config = small(f"model.name={policy}", "warmstart.steps=0", "algorithm.name=grpo", f"run.dir={store.location}")
    job = Job(config, RunFolder(store.location))
    first, second = (LearnerActor(job, config.learner, None) for _ in range(2))
    first.restore(None, 0)
    readings, _ = first.read(played)
    first.update(ScoredBatch(played, readings, Memory(config).credit(played, readings)[0]))
    staged = []

    class Watched(TemporaryDirectory):
        def cleanup(self):
            staged.extend(path.name for path in Path(self.name).rglob("*"))
            super().cleanup()

    monkeypatch.setattr("t2spo_ray.runs.store.s3.TemporaryDirectory", Watched)
    monkeypatch.setattr("learner.shards.FILE_BYTES", 100_000)
    first.save("saved")
    second.restore("saved", 1)
    second.save("again")
    shards = [name for name in store.names("saved") if name.endswith(".safetensors")]
    assert sorted(name for name in staged if name.endswith(".safetensors")) == shards  # only as they are restored
    assert not [name for name in staged if "moments" in name]
    assert len(names := store.names("saved/optimizer")) > 3
    assert all(store.read(f"saved/optimizer/{name}") == store.read(f"again/optimizer/{name}") for name in names)
