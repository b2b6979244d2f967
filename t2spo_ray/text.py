"""Makes text from users, models and environments safe to print and to store."""

import os
import re

SECRET_NAME = re.compile(
    r"(?!.*(bos|eos|pad|unk|sep|cls|mask|stop|start|end|special)_token$)[\w.-]*"
    r"((api|access|secret|private|auth)[_-]?key|token|secret|passw(or)?d|credentials?|authorization|cookie)",
    re.IGNORECASE,
)
"""The name of a credential. A tokenizer's special tokens are none."""
SECRET_VALUE = re.compile(
    r"(?<=://)[^\s/@'\"{}]+(?=@)"  # a URL's user and password
    r"|(?<=[?&])[\w-]*(key|token|secret|password|sig|signature|credential)=[^\s&'\"{}]+"
    r"|\bBearer [\w.~+/=-]{8,}"
    r"|\b(sk-|hf_|ghp_)[\w-]{20,}",
    re.IGNORECASE,
)
"""Text that is a credential by its form."""
_ASSIGNMENT = re.compile(r"""(?<![\w.-])(?P<name>[\w.-]+)['"]?\s*[:=]\s*['"](?P<value>[^'"\n]{8,})['"]""")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
HIDDEN = "[secret]"


def redacted(text: str) -> str:
    """The text without what looks like a credential, or is the value of a variable that is named like one."""
    secrets = [value for name, value in os.environ.items() if SECRET_NAME.fullmatch(name) and len(value) >= 8]
    secrets += [match["value"] for match in _ASSIGNMENT.finditer(text) if SECRET_NAME.fullmatch(match["name"])]
    for secret in secrets:
        text = text.replace(secret, HIDDEN)
    return SECRET_VALUE.sub(HIDDEN, text)


def printable(text: str) -> str:
    """The text with its control characters spelled out, so that a terminal shows them and does not obey them."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def loggable(text: str) -> str:
    """A message as a log may have it: redacted and printable."""
    return printable(redacted(text))
