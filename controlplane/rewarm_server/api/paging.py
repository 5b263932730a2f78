"""Pagination. A token holds the last key, so a list that changes skips and repeats nothing."""

import base64
import copy
import hashlib
from collections.abc import Iterable
from typing import Protocol, TypeVar

from google.protobuf.message import Message
from sortedcontainers import SortedDict

from rewarm.errors import InvalidArgument

Entry = TypeVar("Entry", bound=Message)

DEFAULT_PAGE_SIZE = 100
MAX_PAGE_SIZE = 1000
# A page stays well under the 4 MiB that gRPC clients accept by default.
_PAGE_BYTES = 2 * 2**20
_VERSION = b"1"
_CHECKSUM_BYTES = 8


class ListRequest(Protocol):
    page_size: int
    page_token: str

    def SerializeToString(self, *, deterministic: bool = ...) -> bytes: ...  # noqa: N802


class Pager:
    def __init__(self, request: ListRequest, namespace: str) -> None:
        self.size = min(request.page_size or DEFAULT_PAGE_SIZE, MAX_PAGE_SIZE)
        filters = copy.copy(request)
        filters.page_size, filters.page_token = 0, ""
        self._scope = f"{namespace}/{type(request).__name__}/".encode()
        self._scope += filters.SerializeToString(deterministic=True)
        self.after = self._decode_token(request.page_token) if request.page_token else ""

    def take(self, entries: Iterable[tuple[str, Entry]]) -> tuple[list[Entry], str]:
        """Return a page of `entries`, which must start after `self.after`, and the next token."""
        page, bytes_left, last_key = list[Entry](), _PAGE_BYTES, ""
        for key, entry in entries:
            if len(page) == self.size or bytes_left <= 0:
                return page, self.encode_token(last_key)
            page.append(entry)
            bytes_left, last_key = bytes_left - entry.ByteSize(), key
        return page, ""

    def take_sorted(self, entries: "SortedDict[str, Entry]") -> tuple[list[Entry], str]:
        keys = entries.irange(self.after, inclusive=(False, True))
        return self.take((key, entries[key]) for key in keys)

    def encode_token(self, last_key: str) -> str:
        checksum = hashlib.sha256(self._scope + last_key.encode()).digest()[:_CHECKSUM_BYTES]
        return base64.urlsafe_b64encode(_VERSION + checksum + last_key.encode()).decode()

    def _decode_token(self, token: str) -> str:
        try:
            payload = base64.urlsafe_b64decode(token)
            last_key = payload[len(_VERSION) + _CHECKSUM_BYTES :].decode("ascii")
        except ValueError:
            last_key = ""
        if not last_key or token != self.encode_token(last_key):
            rule = "is not a next_page_token of this list with these filters; restart without it"
            raise InvalidArgument.of([("page_token", rule)])
        return last_key
