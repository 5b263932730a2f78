"""Pages of a list. A token names the last key, so changes between pages skip and repeat nothing."""

import base64
import copy
import hashlib
from collections.abc import Iterable
from typing import Protocol, TypeVar

from google.protobuf.message import Message
from sortedcontainers import SortedDict

from rewarm.errors import InvalidArgument

Entry = TypeVar("Entry", bound=Message)

DEFAULT_PAGE_SIZE, MAX_PAGE_SIZE = 100, 1000
# Well under the 4 MiB that gRPC clients take by default.
_PAGE_BYTES = 2 * 2**20
_VERSION, _CHECK_BYTES = b"1", 8


class ListRequest(Protocol):
    page_size: int
    page_token: str

    def SerializeToString(self) -> bytes: ...  # noqa: N802


class Pager:
    def __init__(self, request: ListRequest, namespace: str) -> None:
        self.size = min(request.page_size or DEFAULT_PAGE_SIZE, MAX_PAGE_SIZE)
        filters = copy.copy(request)
        filters.page_size, filters.page_token = 0, ""
        self._scope = (
            f"{namespace}/{type(request).__name__}/".encode() + filters.SerializeToString()
        )
        self.after = self._decode(request.page_token) if request.page_token else ""

    def take(self, entries: Iterable[tuple[str, Entry]]) -> tuple[list[Entry], str]:
        """One page of the keyed entries behind `after`, and the token for the next."""
        page, room, last = list[Entry](), _PAGE_BYTES, ""
        for key, entry in entries:
            if len(page) == self.size or room <= 0:
                return page, self.token(last)
            page.append(entry)
            room, last = room - entry.ByteSize(), key
        return page, ""

    def take_sorted(self, entries: "SortedDict[str, Entry]") -> tuple[list[Entry], str]:
        keys = entries.irange(self.after, inclusive=(False, True))
        return self.take((key, entries[key]) for key in keys)

    def token(self, last: str) -> str:
        check = hashlib.sha256(self._scope + last.encode()).digest()[:_CHECK_BYTES]
        return base64.urlsafe_b64encode(_VERSION + check + last.encode()).decode()

    def _decode(self, token: str) -> str:
        try:
            last = base64.urlsafe_b64decode(token)[len(_VERSION) + _CHECK_BYTES :].decode("ascii")
        except ValueError:
            last = ""
        if not last or token != self.token(last):
            fault = (
                "is not a next_page_token of this list with these filters; start again without it"
            )
            raise InvalidArgument.of([("page_token", fault)])
        return last
