"""Turns a service's error into a message that has its code, and no secret or signature."""

import re
from collections.abc import Iterable

from rewarm._objects.backend import BackendError
from rewarm._values.text import printable, redact_secrets, shorten

_SIGNED = re.compile(r"\b(sig|signature|credential|security-token)(=|%3D|: ?)[^\s,&]+", re.I)
_DIGEST = re.compile(r"\b[0-9a-f]{64}\b")
_SHORTEST_SECRET = 8
# These errors are worth retrying. S3 can report a failed multipart upload with the status 200,
# and sends RequestTimeout with 400.
_TRANSIENT = {200, 408, 409, 429, "RequestTimeout"}
_NOT_IMPLEMENTED = 501


def from_response(
    status: int, code: str, message: str, secrets: Iterable[str] = ()
) -> BackendError:
    """Describe an HTTP error. Some services quote the request's signature in their message."""
    title = str(status) if code in ("", str(status)) else f"{status} {code}"
    text = f"{title}: {_DIGEST.sub('***', message)}" if message else title
    is_refusal = (status < 500 or status == _NOT_IMPLEMENTED) and not {status, code} & _TRANSIENT
    return BackendError(redact(text, secrets), is_refusal=is_refusal, status=status, code=code)


def redact(text: str, secrets: Iterable[str] = ()) -> str:
    for secret in secrets:
        if len(secret := secret.strip()) >= _SHORTEST_SECRET:
            text = text.replace(secret, "***")
    text = _SIGNED.sub(r"\1\2***", " ".join(text.split()))
    return shorten(printable(redact_secrets(text)), 400)
