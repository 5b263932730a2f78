"""The id that follows a call from its client to the server and on to a worker, in their logs.

A task inherits its creator's context, and may outlive the call by days. So the context holds a
label, which the call wipes as it ends, and not the id itself.
"""

import contextlib
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar, copy_context
from typing import ParamSpec, TypeVar

HEADER = "x-request-id"
RULE = "must be 1 to 253 ASCII characters, with no space"
_VALID = re.compile(r"[!-~]{1,253}")

Headers = Iterable[tuple[str, str | bytes]]
Arguments = ParamSpec("Arguments")
T = TypeVar("T")


def new() -> str:
    return os.urandom(16).hex()


def is_valid(request_id: str) -> bool:
    return _VALID.fullmatch(request_id) is not None


def given(headers: Headers) -> str:
    """As the caller sent it, valid or not, or nothing."""
    for key, value in headers:
        if key == HEADER:
            return str(value)
    return ""


def current() -> str:
    """Of the call that this task works for, or nothing."""
    label = _label.get()
    return label.request_id if label else ""


class Serving:
    """Within it, this task and those that it starts work for the call with these headers."""

    __slots__ = ("request_id",)

    def __init__(self, headers: Headers) -> None:
        self.request_id = theirs if is_valid(theirs := given(headers)) else new()

    def __enter__(self) -> None:
        _label.set(self)

    def __exit__(self, *_: object) -> None:
        self.request_id = ""


class Errands:
    """The label of a long-lived task, which works now for one call, now for another or for none."""

    def __init__(self) -> None:
        self._waiting: list[str] = []

    @property
    def request_id(self) -> str:
        return self._waiting[-1] if self._waiting else ""

    def start(
        self, begin: Callable[Arguments, T], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> T:
        """Call what creates the task."""
        context = copy_context()
        context.run(_label.set, self)
        return context.run(begin, *args, **kwargs)

    @contextlib.contextmanager
    def for_this_call(self) -> Iterator[None]:
        self._waiting.append(request_id := current())
        try:
            yield
        finally:
            self._waiting.remove(request_id)


_label: ContextVar[Serving | Errands | None] = ContextVar("request_id", default=None)
