"""One contract for a run folder on disk and in S3."""

import json
import re
import resource
import secrets
import subprocess
import sys

import pytest

from t2spo_ray.errors import ConfigError, DataError, StorageError
from t2spo_ray.runs import resume
from t2spo_ray.runs.folder import METRICS, Progress, RunFolder
from t2spo_ray.runs.store import LOCK
from tests.helpers import Learner, small


@pytest.fixture(params=["disk", "s3"])
def run(request, tmp_path, monkeypatch):
    if request.param == "disk":
        return RunFolder(tmp_path)
    url = f"{request.getfixturevalue('s3')}/my runs/{secrets.token_hex(4)}/"
    monkeypatch.setattr("t2spo_ray.runs.store.s3.BEAT_SECONDS", 0.4)
    return RunFolder(url)


def save(run, round, content=b"weights"):
    with run.new_checkpoint(run.checkpoint(round), Progress(round, {"loss": 0.5}, "id")) as draft:
        for part in ("", "/memory"):
            with run.store.writing(draft + part) as folder:
                (folder / "file").write_bytes(content)


def test_a_checkpoint_comes_back_whole(run):
    assert run.latest() == Progress()
    for round in (9, 10):
        save(run, round, b"%d" % round)
    assert run.latest() == Progress(10, {"loss": 0.5}, "id")
    with run.store.reading(run.checkpoint(10)) as folder:
        assert (folder / "file").read_bytes() == (folder / "memory/file").read_bytes() == b"10"
    run.prune(1)
    assert run.store.names("checkpoints") == ["round-000010"]


def test_the_best_checkpoint_is_kept(run):
    """Round 5 did better still, and has no checkpoint. Success counts before the score."""
    assert run.best() is None
    for round, success, score in [(1, 0.5, 0), (2, 0.5, 1), (3, 0.2, 9), (4, 0.1, 0), (5, 0.9, 9), (6, 0.3, 0)]:
        run.append_metrics({"round": round, "eval/success": success, "eval/score": score})
        if round != 5:
            save(run, round)
            run.prune(2)
    assert (run.best(), run.checkpoints()) == (2, [2, 4, 6])


def test_an_interrupted_checkpoint_does_not_count_and_leaves_nothing_in_the_next(run):
    save(run, 1)
    with pytest.raises(KeyboardInterrupt), run.new_checkpoint(run.checkpoint(2), Progress(2)) as draft:
        run.store.write(f"{draft}/half", b"")
        raise KeyboardInterrupt
    assert run.latest().round == 1
    save(run, 2)
    assert run.store.names(run.checkpoint(2)) == ["file", "memory", "t2spo.json"]


def test_rewinding_drops_only_what_came_after(run):
    for round in range(4):
        run.append_metrics({"round": round})
        run.store.write(run.episodes("eval", round), b"")
    run.store.write("episodes/notes-000009.txt", b"mine")
    run.store.write(f"{run.store.draft(run.checkpoint(3))}/half", b"")
    run.store.append(METRICS, b'{"round": 4, "tra')
    assert (run.rewind(4), run.rewind(1)) == (False, True)
    assert run.store.read(METRICS) == b'{"round": 0}\n{"round": 1}\n'
    assert run.store.names("episodes") == ["eval-000000.parquet", "eval-000001.parquet", "notes-000009.txt"]
    assert run.store.names("checkpoints") == []


def test_a_used_folder_is_refused(run):
    with run.store.locked():
        run.require_unused()
        run.describe(small(), {})
        run.require_unused()  # it has made nothing yet
        run.append_metrics({"round": 0})
    with pytest.raises(ConfigError, match=r"never overwritten: go on with run\.resume=true"):
        run.require_unused()
    assert run.config() == small()


def test_a_newer_or_damaged_checkpoint_is_named(run):
    for content, message in ((json.dumps({"format": 99}).encode(), "has format 99"), (b"{", "is damaged")):
        run.store.write(f"{run.checkpoint(1)}/t2spo.json", content)
        with pytest.raises(DataError, match=f"round-000001/t2spo.json {message}"):
            run.latest()


@pytest.mark.slow
def test_two_jobs_cannot_hold_one_folder_but_a_killed_one_lets_go(run, monkeypatch):
    script = f"""
import t2spo_ray.runs.folder as folders
if "s3:" in {str(run)!r}:
    import t2spo_ray.runs.store.s3 as s3; s3.BEAT_SECONDS = 0.2
with folders.RunFolder({str(run)!r}).store.locked():
    print(flush=True); input()
"""
    run.describe(small(), {})
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        assert other.stdout.readline()
        with monkeypatch.context() as patch:
            if "s3:" in str(run):
                patch.setattr("t2spo_ray.runs.store.s3.LEASE_BEATS", 300)  # a look ends at the holder's next beat
            with pytest.raises(ConfigError, match="another job is writing"), run.store.locked():
                pass
            run.ask_for_workers(3)
        other.kill()
    assert run.workers_asked_for() == 3
    with pytest.raises(ConfigError, match="no job is running"):
        run.ask_for_workers(2)
    with run.store.locked():
        assert RunFolder(str(run)).store.in_use()


@pytest.mark.parametrize("run", ["s3"], indirect=True)
def test_a_job_whose_lease_was_taken_writes_no_more(run):
    with run.store.locked():
        RunFolder(str(run)).store.write(LOCK, b"another 0")
        with pytest.raises(StorageError, match="another job took"):
            run.append_metrics({"round": 1})
    assert (run.store.read(METRICS), run.store.read(LOCK)) == (None, b"another 0")


def test_a_disk_that_refuses_a_write_leaves_the_last_checkpoint_whole(policy, tmp_path):
    run, learner, limits = RunFolder(tmp_path), Learner(policy, small()), resource.getrlimit(resource.RLIMIT_FSIZE)

    def checkpoint(round):
        with run.new_checkpoint(run.checkpoint(round), Progress(round)) as draft, run.store.writing(draft) as folder:
            learner.save(folder)

    checkpoint(1)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(StorageError, match=r"too large.*run\.resume=true"):
            checkpoint(2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert run.store.names("checkpoints") == ["round-000001"]
    learner.restore(tmp_path / run.checkpoint(1), 1)


def test_places_that_cannot_hold_a_run(tmp_path, s3):
    (tmp_path / "file").touch()
    with pytest.raises(ConfigError, match="never overwritten"):
        RunFolder(tmp_path / "file").require_unused()
    with pytest.raises(ConfigError, match="cannot create"), RunFolder(tmp_path / "file/run").store.locked():
        pass
    with pytest.raises(StorageError, match="NoSuchBucket"):
        RunFolder("s3://no-such-bucket/run").require_unused()
    for url in ("s3://id:hunter2@runs/run", "s3://runs/run?key=hunter2", "s3://runs", "gs://runs/run"):
        with pytest.raises(ConfigError, match="s3://BUCKET/FOLDER") as refusal:
            RunFolder(url)
        assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    "change",
    [
        "model.name=other/model",
        "estimator.encoder=other/encoder",
        "estimator.state_fields=[task]",
        "env.name=webshop",
        "env.generator.seed=1",
        "learner.lora.rank=2",
        "algorithm.name=grpo",
        "run.seed=1",
        "rollout.tasks=7",
    ],
)
def test_a_change_that_would_corrupt_a_run_is_refused_by_name(change):
    key = change.partition("=")[0]
    with pytest.raises(ConfigError, match=f"cannot resume: {re.escape(key)} was"):
        resume.checked_changes(small(change), small())
    assert [*resume.checked_changes(small(change, f"run.accept_changes=[{key}]"), small())] == [key]


def test_hardware_and_tuning_may_change():
    changes = ["rollout.workers=5", "learner.ranks=2", "learner.lr=1", "run.rounds=99", "estimator.neighbours=9"]
    assert len(resume.checked_changes(small(*changes), small())) == len(changes)


def test_the_same_name_with_other_content_is_refused():
    before, after = ({"env": {"tasks_sha256": "1"}, "policy": {"sha256": {"model": digest}}} for digest in "ab")
    resume.require_same_contents(before, before, small())
    with pytest.raises(ConfigError, match=r"what model\.name names has other content"):
        resume.require_same_contents(after, before, small())


def test_pruning_keeps_the_last_round_that_skipped_nothing(run):
    for round in range(1, 5):
        with (
            run.new_checkpoint(run.checkpoint(round), Progress(round, {"policy/skipped_steps": round // 3})) as draft,
            run.store.writing(draft),
        ):
            pass
        run.prune(1)
    assert run.checkpoints() == [2, 4]
