"""Reads a request's fields strictly, so that none is ever ignored."""

import asyncio
import base64
import json
from collections.abc import Mapping
from typing import Any, Self, TypeVar

from aiohttp import web

from rewarm._values.text import is_utf8, quote
from rewarm.errors import InvalidArgument
from rewarm_server.gateway.e2b.errors import NotServed

T = TypeVar("T")

# This fits the 4 MiB of input that a process takes at once, in base64.
MAX_BODY_BYTES = 6 * 2**20
_BODY_SECONDS = 60
_MAX_NUMBER = 2**31 - 1
_TYPE_NAMES = {bool: "true or false", int: "a whole number", str: "text", list: "a list"}


class Fields:
    """A JSON object or a query. Leaving its `with` block refuses every field that was not read."""

    def __init__(self, values: Mapping[str, Any], prefix: str = "") -> None:
        # Otherwise a signature could cover one value of a parameter, and the call use another.
        if len(set(values)) < len(values):
            raise InvalidArgument.of([("", "a parameter of the query is repeated")])
        self._unread = {name: value for name, value in values.items() if value is not None}
        self._prefix = prefix
        self._children: list[Fields] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is None:
            self._refuse_unread()

    def __contains__(self, name: str) -> bool:
        return name in self._unread

    def _refuse_unread(self) -> None:
        for name, value in self._unread.items():
            if value not in ([], {}):
                raise NotServed(f"the field {quote(self._prefix + name)}")
        for child in self._children:
            child._refuse_unread()

    def invalid(self, name: str, rule: str) -> InvalidArgument:
        return InvalidArgument.of([(self._prefix + name, rule)])

    def _check(self, name: str, value: Any, kind: type[T]) -> T:
        if type(value) is not kind or (isinstance(value, str) and not is_utf8(value)):
            raise self.invalid(name, f"must be {_TYPE_NAMES.get(kind, 'an object')}")
        return value

    def _take(self, name: str, default: T) -> T:
        return self._check(name, self._unread.pop(name, default), type(default))

    def text(self, name: str) -> str:
        return self._take(name, "")

    def flag(self, name: str, *, default: bool = False) -> bool:
        return self._take(name, default)

    def require_default(self, name: str, *, default: bool) -> None:
        """Read a flag, and refuse any value but the default."""
        if self.flag(name, default=default) != default:
            raise NotServed(f"{self._prefix}{name}: {json.dumps(not default)}")

    def number(self, name: str, default: int = 0, low: int = 0, high: int = _MAX_NUMBER) -> int:
        value = self._unread.pop(name, default)
        if isinstance(value, str) and value.isdecimal() and len(value) < 20:
            value = int(value)
        if not low <= (number := self._check(name, value, int)) <= high:
            raise self.invalid(name, f"must be from {low:,} to {high:,}")
        return number

    def data(self, name: str) -> bytes:
        try:
            return base64.b64decode(self.text(name), validate=True)
        except ValueError:
            raise self.invalid(name, "must be base64") from None

    def texts(self, name: str) -> list[str]:
        return [self._check(f"{name}[]", item, str) for item in self._take(name, list[Any]())]

    def text_map(self, name: str) -> dict[str, str]:
        pairs = self._take(name, dict[str, Any]()).items()
        return {self._check(name, k, str): self._check(f"{name}[]", v, str) for k, v in pairs}

    def child(self, name: str) -> "Fields":
        self._children.append(Fields(self._take(name, dict[str, Any]()), f"{self._prefix}{name}."))
        return self._children[-1]


def parse(body: bytes) -> Fields:
    try:
        values = json.loads(body or b"{}")
    except (ValueError, RecursionError):
        values = None
    if not isinstance(values, dict):
        raise InvalidArgument.of([("", "the body must be a JSON object")])
    return Fields(values)


def body_size(request: web.Request) -> int:
    """Return the most bytes that `read_body` can buffer for this request."""
    declared = request.content_length or MAX_BODY_BYTES
    return min(declared, MAX_BODY_BYTES) if request.body_exists else 0


async def read_body(request: web.Request) -> bytes:
    if request.headers.get("Content-Encoding", "identity") != "identity":
        raise NotServed("a compressed request, other than a file's upload")
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            return await request.clone(client_max_size=MAX_BODY_BYTES).read()
    except (web.HTTPRequestEntityTooLarge, TimeoutError):
        rule = f"the body must take at most {MAX_BODY_BYTES >> 20} MiB and {_BODY_SECONDS} s"
        raise InvalidArgument.of([("", rule)]) from None


async def read(request: web.Request) -> Fields:
    return parse(await read_body(request))
