"""Makes text from users, models and environments safe to print and to store."""

import json
import os
import re
from functools import lru_cache
from typing import Any, TypeVar
from urllib.parse import quote, unquote

T = TypeVar("T")

MIN_SECRET_CHARS = 8
SECRET_NAME = re.compile(
    r"(?!.*(bos|eos|pad|unk|sep|cls|mask|stop|start|end|special)_token$)[\w.-]*"
    r"((api|access|secret|private|auth)[_-]?key|token|secret|pass(w(or)?d|phrase)|[._-]pwd|credentials?|authorization"
    r"|cookie)",
    re.IGNORECASE,
)
"""The name of a credential. A tokenizer's special tokens are none."""
MAYBE_SECRET_NAME = re.compile(
    r"(.*[._-])?(\w*keys?|auth|pass|pw|pat|tokens|secrets?|bearer|jwt)([._-].*)?", re.IGNORECASE
)
RANDOM = re.compile(r"\S*(?=[a-z]*\d)(?=\d*[a-z])[a-z\d]{12}\S*", re.IGNORECASE)
"""A name such as `openai_key` is a credential's only if its value has this form, since `answer_key` is none."""
SECRET_VALUE = re.compile(
    r"(?<=://)[^\s/@'\"{}]+(?=@)"  # a URL's user and password
    r"|(?<=[?&])[\w-]*(key|token|secret|password|sig|signature|credential)=[^\s&'\"{}]+"
    r"|(?<=[; -])(password|pwd|accountkey|sharedaccesskey)=(?![\w.]+[,)(\[])[^\s;'\"{}]+"  # in a DSN, and not in code
    r"|^(password|pwd)=[^\s;'\"{}]+"
    r"|\b(authorization|cookie|api-key|[a-z]+-token): +(?=[^\n'\"{}]*[\d=])[\w .~+/=-]{8,}"  # an HTTP header
    r"|\bBearer [\w.~+/=-]{8,}"
    r"|\b(sk-|hf_|gh[opsu]_|github_pat_|glpat-|xox[abp]-|AIza)[\w-]{20,}|\b(?-i:AKIA[A-Z0-9]{16})|\beyJ[\w-]{8,}\.eyJ[\w.-]+"
    r"|(?<=hooks\.slack\.com/services/)[\w/]+"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----[^-]*",
    re.IGNORECASE,
)
"""Text that is a credential by its form."""
_ASSIGNMENT = re.compile(r"""(?<![\w.-])(?P<name>[\w.-]+)['"]?\s*[:=]\s*['"](?P<value>[^'"\n]{8,})['"]""")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
HIDDEN = "[secret]"


def is_secret(name: str, value: str) -> bool:
    """Whether a setting or a variable is a credential, by its name."""
    return bool(SECRET_NAME.fullmatch(name) or (MAYBE_SECRET_NAME.fullmatch(name) and RANDOM.fullmatch(value)))


def without_secrets(value: T) -> T:
    """A text, or lists and dicts of texts, without the values of this process's secret variables."""
    # `os.environ.items()` decodes every entry, which takes longer than a step of ALFWorld.
    secrets = _secret_values(tuple(os.environ._data.items()))  # type: ignore[attr-defined]
    return _replaced(value, secrets) if secrets else value


def redacted(text: str) -> str:
    """The text without the values of secret variables, and without what looks like a credential."""
    assigned = [match["value"] for match in _ASSIGNMENT.finditer(text) if is_secret(match["name"], match["value"])]
    return SECRET_VALUE.sub(HIDDEN, _replaced(without_secrets(text), assigned))


@lru_cache(1)
def _secret_values(_: object) -> list[str]:
    """The secrets in `os.environ`, longest first: as they are, and as JSON and URLs spell them."""
    found = set()
    for name, value in os.environ.items():
        parts = [unquote(re.split("[:= ]", match[0].rstrip("="))[-1]) for match in SECRET_VALUE.finditer(value)]
        for secret in [value.strip()] * is_secret(name, value.strip()) + parts:  # a URL or a DSN holds one as a part
            if len(secret) >= MIN_SECRET_CHARS:
                found |= {secret, json.dumps(secret)[1:-1], quote(secret, safe="")}
    return sorted(found, key=lambda secret: (-len(secret), secret))


def _replaced(value: Any, secrets: list[str]) -> Any:
    if isinstance(value, dict):
        return {_replaced(key, secrets): _replaced(item, secrets) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_replaced(item, secrets) for item in value]
    for secret in secrets if isinstance(value, str) else ():
        value = value.replace(secret, HIDDEN)
    return value


def printable(text: str) -> str:
    """The text with its control characters spelled out, so that a terminal shows them and does not obey them."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def loggable(text: str) -> str:
    """A message as a log may have it: redacted and printable."""
    return printable(redacted(text))
