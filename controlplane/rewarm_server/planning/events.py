"""Filters and groups the fleet's events."""

from collections.abc import Iterable, Iterator

from rewarm import v1 as pb
from rewarm._values.times import seconds
from rewarm_server.fleet.history import History

MAX_GROUPS = 1000


def find(
    history: History, request: pb.ListEventsRequest, before: str = ""
) -> Iterator[tuple[str, pb.Event]]:
    for name, event in history.newest_first(before):
        if seconds(event.time) < seconds(request.since_time):
            return
        has_kind = request.kind in (pb.EVENT_KIND_UNSPECIFIED, event.kind)
        if has_kind and request.pool in ("", event.pool):
            yield name, event


def group(newest_first: Iterable[pb.Event], request: pb.ListEventsRequest) -> list[pb.EventGroup]:
    groups: dict[tuple[int, str, str], pb.EventGroup] = {}
    for event in newest_first:
        pool = event.pool if request.group_by_pool else ""
        for attribute in (request.group_by_attribute and event.attributes) or [""]:
            key = event.kind, pool, attribute
            if key not in groups:
                groups[key] = pb.EventGroup(
                    kind=event.kind, pool=pool, attribute=attribute, last_time=event.time
                )
            groups[key].event_count += 1
            groups[key].first_time.CopyFrom(event.time)
    return sorted(groups.values(), key=lambda row: -row.event_count)[:MAX_GROUPS]
