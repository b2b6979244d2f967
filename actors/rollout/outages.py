"""Tells an outage of a service or of the machine from an error that the policy caused, by type and HTTP status."""

import errno
import socket
import sys
import time
import traceback
from collections.abc import Iterator, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

from t2spo_ray.errors import TransientError

NO_ANSWER = {
    "aiohttp": ("ClientConnectionError", "ClientPayloadError"),
    "botocore.exceptions": ("ConnectionError", "HTTPClientError"),
    "http.client": ("BadStatusLine", "IncompleteRead"),
    "redis": ("ConnectionError", "TimeoutError"),
    "requests": ("ConnectionError", "Timeout"),
    "urllib3.exceptions": ("TimeoutError", "ProtocolError", "ResponseError"),
    "websockets.exceptions": ("ConnectionClosedError",),
    **dict.fromkeys(("httpx", "httpx2"), ("TimeoutException", "NetworkError", "RemoteProtocolError", "ProxyError")),
    **dict.fromkeys(("openai", "anthropic"), ("APIConnectionError",)),
}
"""By module, the errors for a request that got no whole answer."""
BAD_STATUS = {
    "aiohttp": ("ClientResponseError",),
    **dict.fromkeys(("urllib.error", "requests"), ("HTTPError",)),
    **dict.fromkeys(("httpx", "httpx2"), ("HTTPStatusError",)),
    **dict.fromkeys(("openai", "anthropic"), ("APIStatusError",)),
}
"""By module, the errors for an answer with a bad status."""
OUTAGE_STATUSES = {401, 402, 407, 408, 429, *range(500, 600)}
"""Any other status, such as 400 or 404, says that the request was wrong, and the policy may have written that."""
NETWORK_PACKAGES = ("socket", "ssl", "aiohttp", "httpcore", "httpcore2", "websockets")
MACHINE_FAULTS = (errno.EMFILE, errno.ENFILE, errno.ENOSPC, errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTUNREACH)


def outage_wait(error: BaseException) -> float | None:
    """None unless the error, or one that led to it, is an outage. Else the seconds in its `Retry-After`, or 0."""
    waits = []
    for each in _chain(error):
        if _is_one_of(each, BAD_STATUS):
            answer: Any = each if hasattr(each, "status") else getattr(each, "response", None)
            if getattr(answer, "status", getattr(answer, "status_code", None)) in OUTAGE_STATUSES:
                waits.append(_seconds((answer.headers or {}).get("Retry-After", "0")))
        elif _got_no_answer(each):
            waits.append(0.0)
    return max(waits, default=None)


def _got_no_answer(error: BaseException) -> bool:
    if isinstance(error, (TransientError, ConnectionError, socket.gaierror)) or _is_one_of(error, NO_ANSWER):
        return True
    if isinstance(error, TimeoutError):  # it may also be a limit on the policy's code, so ask what it waited for
        frames = (frame for each in _chain(error) for frame, _ in traceback.walk_tb(each.__traceback__))
        return any(frame.f_globals.get("__name__", "").partition(".")[0] in NETWORK_PACKAGES for frame in frames)
    return isinstance(error, OSError) and error.errno in MACHINE_FAULTS


def _is_one_of(error: BaseException, kinds: Mapping[str, tuple[str, ...]]) -> bool:
    """It imports nothing: a library that is not loaded has raised no error."""
    return any(
        isinstance(error, getattr(sys.modules.get(module), name, ())) for module in kinds for name in kinds[module]
    )


def _chain(error: BaseException) -> Iterator[BaseException]:
    """The error, those that led to it, and the members of any group among them."""
    found = [error]
    for each in found:
        yield each
        members = each.exceptions if isinstance(each, BaseExceptionGroup) else ()
        found += [other for other in (each.__cause__ or each.__context__, *members) if other and other not in found]


def _seconds(retry_after: str) -> float:
    """The header holds seconds or a date."""
    with suppress(ValueError):
        return max(0.0, float(retry_after))
    with suppress(ValueError):
        return max(0.0, parsedate_to_datetime(retry_after).timestamp() - time.time())
    return 0.0
