"""Keeps each list on the status page short, and cheap to compute at any fleet size."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import islice, takewhile
from typing import Generic, NamedTuple, TypeVar

from rewarm_server.time_slicing import TimeSlicer

T = TypeVar("T")

ROWS_PER_PAGE = 50
_KEYS_PER_BATCH = 100


class Page(Generic[T]):
    """One numbered page of a list. A list can shrink, so a page beyond its end is the last one."""

    def __init__(self, items: Sequence[T], number: int, size: int = ROWS_PER_PAGE) -> None:
        self.total = len(items)
        self.pages = max(1, math.ceil(self.total / size))
        self.number = min(number, self.pages)
        self.start = (self.number - 1) * size
        self.shown = items[self.start : self.start + size]


class Found(NamedTuple, Generic[T]):
    items: list[T]
    after: str
    """The key after which the search goes on, or "" if it has reached the end."""


async def search(
    read: Callable[[str], Iterable[tuple[str, T | None]]],
    after: str,
    size: int = ROWS_PER_PAGE,
    max_keys: float = math.inf,
) -> Found[T]:
    """Search an index in time slices, until `size` items match or `max_keys` have been read.

    `read` yields the keys after a given one, each with its item, or with None if that does not
    match. It is called again for each batch, since the index may change in between.
    """
    slicer, items = TimeSlicer(), list[T]()
    while max_keys > 0:
        first = after
        for key, item in islice(read(after), _KEYS_PER_BATCH):
            if item is not None:
                if len(items) == size:
                    return Found(items, after)
                items.append(item)
            after = key
        if after == first:
            return Found(items, "")
        max_keys -= _KEYS_PER_BATCH
        await slicer.pause()
    return Found(items, after)


def with_prefix(
    prefix: str, ids_after: Callable[[str], Iterable[str]], after: str
) -> Iterable[str]:
    """Return the sorted ids after `after` that start with `prefix`, and read no others."""
    # A tilde sorts after every character of an id.
    just_before = prefix and f"{prefix[:-1]}{chr(ord(prefix[-1]) - 1)}~"
    return takewhile(lambda key: key.startswith(prefix), ids_after(max(after, just_before)))
