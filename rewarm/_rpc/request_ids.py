"""Request ids, which tie together a call's log lines in the client, the server and a worker.

A task inherits its creator's context, and may outlive the call by days. So the context holds a
`Serving`, which clears its id when the call ends, and not the id itself.
"""

import os
import re
from collections.abc import Iterable
from contextvars import ContextVar

HEADER = "x-request-id"
RULE = "must be 1 to 253 ASCII characters, with no space"
_VALID = re.compile(r"[!-~]{1,253}")

Headers = Iterable[tuple[str, str | bytes]]


def new() -> str:
    return os.urandom(16).hex()


def is_valid(request_id: str) -> bool:
    return _VALID.fullmatch(request_id) is not None


def given(headers: Headers) -> str:
    """Return the id that the caller sent, valid or not, or "" if it sent none."""
    for key, value in headers:
        if key == HEADER:
            return str(value)
    return ""


def current() -> str:
    """Return the id of the call that this task is serving, or "" if there is none."""
    serving = _serving.get()
    return serving.request_id if serving else ""


class Serving:
    """A context in which this task, and those that it starts, log under a call's request id."""

    __slots__ = ("request_id",)

    def __init__(self, headers: Headers) -> None:
        self.request_id = sent if is_valid(sent := given(headers)) else new()

    def __enter__(self) -> None:
        _serving.set(self)

    def __exit__(self, *_: object) -> None:
        self.request_id = ""


_serving: ContextVar[Serving | None] = ContextVar("request_id", default=None)
