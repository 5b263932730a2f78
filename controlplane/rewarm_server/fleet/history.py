"""The bounded history of events."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator

from sortedcontainers import SortedDict, SortedList

from rewarm import v1 as pb
from rewarm._values.text import shorten
from rewarm._values.times import timestamp
from rewarm_server.fleet import keys
from rewarm_server.store.edit import Edit

# The limit is per kind, so that a flood of cold starts cannot evict the event that caused it.
EVENTS_PER_KIND = 5000


def record(edit: Edit, now: float, event: pb.Event) -> None:
    """Add an event to the edit that causes it, so that neither happens without the other."""
    event.time.CopyFrom(timestamp(now))
    event.detail = shorten(event.detail, 1024)
    digest = hashlib.sha256(event.SerializeToString()).hexdigest()[:12]
    edit.put(f"{keys.EVENTS}{round(now * 1e6):016d}-{digest}", event)


class History:
    def __init__(self) -> None:
        self._events: SortedDict[str, pb.Event] = SortedDict()
        self._by_kind: defaultdict[int, SortedList[str]] = defaultdict(SortedList)

    def set(self, name: str, event: pb.Event | None) -> None:
        if old := self._events.pop(name, None):
            self._by_kind[old.kind].remove(name)
        if event:
            self._events[name] = event
            self._by_kind[event.kind].add(name)

    def newest_first(self, before: str = "") -> Iterator[tuple[str, pb.Event]]:
        names = self._events.irange(maximum=before or None, inclusive=(True, False), reverse=True)
        return ((name, self._events[name]) for name in names)

    def excess_keys(self) -> list[str]:
        """Return the keys of the oldest events, which exceed the limit for their kind."""
        kinds = self._by_kind.values()
        return [keys.EVENTS + name for names in kinds for name in names[:-EVENTS_PER_KIND]]
