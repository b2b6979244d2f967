"""Where a run folder lives: on a file system, or in S3."""

import re
from pathlib import Path

from t2spo_ray.errors import ConfigError
from t2spo_ray.packages import require_extra
from t2spo_ray.runs.store.local import LocalStore
from t2spo_ray.runs.store.protocol import LOCK, Store

__all__ = ["LOCK", "Store", "open_store"]


def open_store(location: str | Path) -> Store:
    """The store for a path or an `s3://` URL."""
    if "://" not in str(location):
        return LocalStore(Path(location).expanduser().absolute())
    match = re.fullmatch(r"s3://([\w.-]+)/+([^?]*[^?/])/*", str(location))
    if not match:
        raise ConfigError(  # without the URL, which may hold a key
            "a run folder is a path, or s3://BUCKET/FOLDER with no key or query in it. "
            "Keys and the endpoint come from the AWS_* variables"
        )
    require_extra("a run folder in S3", "s3", "boto3")
    from t2spo_ray.runs.store.s3 import S3Store

    return S3Store(*match.groups())
