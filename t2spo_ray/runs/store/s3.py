"""A run folder in S3, or in a service like it that has conditional writes."""

import io
import secrets
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import Any

import boto3
from boto3.exceptions import Boto3Error
from botocore.config import Config
from botocore.exceptions import (
    BotoCoreError,
    ClientError,
    IncompleteReadError,
    ReadTimeoutError,
    ResponseStreamingError,
)

from t2spo_ray.errors import StorageError
from t2spo_ray.runs.store.local import reporting
from t2spo_ray.runs.store.protocol import LOCK, busy

ATTEMPTS = 6
BEAT_SECONDS = 5.0
LEASE_BEATS = 6
"""A lock that is not renewed for this many heartbeats belongs to a dead job. So machines' clocks need not agree."""

_CONFLICT = ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey")
_leases: dict[int, "_Lease"] = {}
"""By the id of the store that holds each. A store is sent to the actors, and its lease is not."""


@cache
def _client() -> Any:
    try:
        return boto3.client("s3", config=Config(retries={"mode": "standard", "max_attempts": ATTEMPTS}))
    except ValueError as error:
        raise StorageError(f"{error}. Give AWS_ENDPOINT_URL as a whole URL, such as https://HOST:PORT") from error


def _get(at: dict[str, str]) -> tuple[bytes, str] | None:
    """An object's content and ETag, or None if there is none. boto3 retries a request, but not a reply that is cut."""
    attempt = 1
    while True:
        try:
            found = _client().get_object(**at)
            return found["Body"].read(), found["ETag"]
        except _client().exceptions.NoSuchKey:
            return None
        except (IncompleteReadError, ReadTimeoutError, ResponseStreamingError):
            attempt = attempt + 1
            if attempt > ATTEMPTS:
                raise


class S3Store:
    """A `Store` under a prefix of a bucket."""

    def __init__(self, bucket: str, prefix: str) -> None:
        self._bucket = bucket
        self._prefix = prefix
        self.location = f"s3://{bucket}/{prefix}"
        self._holder: str | None = None
        """The job's name in the lock. It travels to the actors, which check it before they write."""

    def names(self, folder: str = "") -> list[str]:
        return sorted({name.partition("/")[0] for name in self._under(folder, Delimiter="/")})

    def read(self, name: str) -> bytes | None:
        with self._reporting(name):
            found = _get(self._at(name))
            return found[0] if found else None

    def write(self, name: str, content: bytes) -> None:
        with self._changing(name):
            _client().upload_fileobj(io.BytesIO(content), **self._at(name))

    def append(self, name: str, content: bytes) -> None:
        self.write(name, (self.read(name) or b"") + content)

    def remove(self, name: str) -> None:
        with self._changing(name):
            for each in [*(f"{name}/{inner}" for inner in self._under(name)), name]:
                _client().delete_object(**self._at(each))

    @contextmanager
    def reading(self, folder: str, without: Collection[str] = ()) -> Iterator[Path]:
        with TemporaryDirectory() as copy:
            with self._reporting(folder), reporting(Path(copy)):
                for name in self._under(folder):
                    path = Path(copy, name)
                    inside = path.resolve().is_relative_to(Path(copy).resolve())
                    if inside and not any(map(PurePosixPath(name).is_relative_to, without)):
                        path.parent.mkdir(parents=True, exist_ok=True)
                        _client().download_file(**self._at(f"{folder}/{name}"), Filename=path)
            yield Path(copy)

    @contextmanager
    def writing(self, folder: str) -> Iterator[Path]:
        with TemporaryDirectory() as name, reporting(local := Path(name)):
            yield local
            with self._changing(folder):
                for path in local.rglob("*"):
                    if path.is_file() and not path.is_symlink():
                        _client().upload_file(path, **self._at(f"{folder}/{path.relative_to(local)}"))

    def draft(self, folder: str) -> str:
        return folder

    def publish(self, folder: str, marker: str, content: bytes) -> None:
        self.write(f"{folder}/{marker}", content)

    @contextmanager
    def locked(self) -> Iterator[None]:
        lease = _Lease(self._at(LOCK))
        ended = threading.Event()
        with self._reporting(LOCK):
            if not lease.take():
                raise busy(self.location)

        def beat() -> None:
            while not ended.wait(BEAT_SECONDS):
                with suppress(BotoCoreError, ClientError):  # the next change to the folder reports it
                    lease.renew()

        _leases[id(self)] = lease
        beating = threading.Thread(target=beat, daemon=True)
        self._holder = lease.holder
        beating.start()
        try:
            yield
        finally:
            ended.set()
            beating.join()
            del _leases[id(self)]
            self._holder = None
            with suppress(BotoCoreError, ClientError):  # then it runs out
                if lease.renew():
                    _client().delete_object(**self._at(LOCK))

    def in_use(self) -> bool:
        with self._reporting(LOCK):
            lease = _Lease(self._at(LOCK))
            return lease.is_renewed(lease.look()[1])

    def _at(self, name: str) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": str(PurePosixPath(f"{self._prefix}/{name}"))}

    def _under(self, folder: str, **options: str) -> list[str]:
        prefix = self._at(folder)["Key"] + "/"
        found = []
        with self._reporting(folder):
            pages = _client().get_paginator("list_objects_v2").paginate(Bucket=self._bucket, Prefix=prefix, **options)
            for page in pages:
                found += [item["Key"] for item in page.get("Contents", ()) if not item["Key"].endswith("/")]
                found += [item["Prefix"] for item in page.get("CommonPrefixes", ())]
        return [key.removeprefix(prefix) for key in found]

    @contextmanager
    def _changing(self, name: str) -> Iterator[None]:
        with self._reporting(name):
            lease = _leases.get(id(self))
            if self._holder and not (lease.renew() if lease else _Lease(self._at(LOCK)).look()[0] == self._holder):
                raise StorageError(f"another job took {self.location} over while this one was out of touch")
            yield

    @contextmanager
    def _reporting(self, name: str) -> Iterator[None]:
        try:
            yield
        except (BotoCoreError, ClientError, Boto3Error) as error:
            raise StorageError(
                f"cannot use {self.location}/{name}: {error}. Check the bucket, and the AWS_* variables on every node"
            ) from error


class _Lease:
    """An object that its holder keeps rewriting, each time on the condition that nobody else has."""

    def __init__(self, at: dict[str, str]) -> None:
        self._at = at
        self.holder = secrets.token_hex(8)
        self._turn = threading.Lock()

    def take(self) -> bool:
        _, tag = self.look()
        return not self.is_renewed(tag) and self._put(self.look()[1] and tag)

    def renew(self) -> bool:
        with self._turn:
            holder, tag = self.look()
            return holder == self.holder and self._put(tag)

    def look(self) -> tuple[str | None, str | None]:
        """The holder, and the object's ETag."""
        found = _get(self._at)
        return (found[0].decode().partition(" ")[0], found[1]) if found else (None, None)

    def is_renewed(self, tag: str | None) -> bool:
        for _ in range(5 * LEASE_BEATS if tag else 0):
            time.sleep(BEAT_SECONDS / 5)
            now = self.look()[1]
            if now != tag:
                return now is not None
        return False

    def _put(self, over: str | None) -> bool:
        """Write the lock if it still has this ETag, or with None if there is none. Returns whether that worked."""
        condition = {"IfMatch": over.strip('"')} if over else {"IfNoneMatch": "*"}  # Ceph takes no quotes
        body = f"{self.holder} {secrets.token_hex(8)}".encode()
        try:
            _client().put_object(**self._at, Body=body, **condition)
        except ClientError as error:
            if error.response["Error"]["Code"] not in _CONFLICT:
                raise
            now = _get(self._at)
            if now and now[1] == over:
                raise  # nobody else wrote, so the server does not understand the condition
            return bool(now and now[0] == body)  # a retried request conflicts with its own first try
        return True
