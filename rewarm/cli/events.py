"""rewarm events"""

from __future__ import annotations

import time
from itertools import islice
from typing import Annotated, Literal

from cyclopts import Parameter

from rewarm._app.flags import Count
from rewarm._values.text import format_enum, format_list, parse_enum
from rewarm.cli import inputs, output
from rewarm.cli.lazy import clients, pb
from rewarm.cli.listing import PAGE_SIZE, ListFlags, Listing
from rewarm.cli.output import Cell

Kind = Literal[
    "runtime-changed",
    "worker-lost",
    "restore-failed",
    "cold-start",
    "purge-paused",
    "sandbox-superseded",
    "sandbox-suspended",
    "sandbox-resumed",
    "sandbox-moved",
    "handover-failed",
    "sandbox-timed-out",
    "sandbox-rebooted",
    "template-built",
    "template-failed",
    "gpus-lost",
    "gpus-recovered",
]
# An event's time is set before it is stored, so it can appear after a later event.
_LATE_SECONDS = 10


def events(
    *,
    kind: Kind | None = None,
    pool: str = "",
    since: str | None = None,
    group_by: Annotated[
        tuple[Literal["pool", "attribute"], ...], Parameter(consume_multiple=True)
    ] = (),
    limit: Count = 100,
    flags: ListFlags = ListFlags(),
) -> None:
    """Show what has happened to workers, sandboxes, templates and virtual GPUs.

    The newest events come first, except with --watch.

    $ rewarm events --since 2h --group-by pool attribute
    $ rewarm events --kind cold-start --watch

    Args:
        kind: List only events of this kind.
        pool: List only this pool's events.
        since: List only events since this time, or since this long ago, such as 2h.
        group_by: Count the events by kind, and by pool, attribute or both.
        limit: The maximum number of events to list, or 0 for all.
    """
    request = pb.ListEventsRequest(
        kind=parse_enum(pb.EventKind, kind),
        pool=pool,
        since_time=inputs.parse_time(since, time.time()),
        group_by_pool="pool" in group_by,
        group_by_attribute="attribute" in group_by,
        page_size=limit or PAGE_SIZE,
    )
    if group_by:
        _GROUPS.show(flags, lambda client: client.list_events(request).groups)
        return

    def fetch(client: clients.Client) -> list[pb.Event]:
        nonlocal limit
        fetched = list(islice(client.iter_events(request), limit or None))
        if not flags.watch:
            return fetched
        if fetched:
            # Later polls fetch every event since these.
            overlap = fetched[0].time.ToNanoseconds() - _LATE_SECONDS * 10**9
            request.since_time.FromNanoseconds(max(overlap, fetched[-1].time.ToNanoseconds()))
        limit, request.page_size = 0, PAGE_SIZE
        return fetched[::-1]

    _EVENTS.show(flags, fetch)


def _kind(kind: pb.EventKind.ValueType) -> str:
    return format_enum(pb.EventKind, kind)


def _row(event: pb.Event) -> tuple[Cell, ...]:
    detail = f"sandbox {event.sandbox_id}: {event.detail}" if event.sandbox_id else event.detail
    detail = f"template {event.template_id}: {detail}" if event.template_id else detail
    is_bad = event.orphaned_runtime_ids or event.kind in (
        pb.EVENT_KIND_HANDOVER_FAILED,
        pb.EVENT_KIND_TEMPLATE_FAILED,
        pb.EVENT_KIND_GPUS_LOST,
    )
    styled = output.Styled(detail, "bad" if is_bad else "")
    subjects = event.pool, event.worker_id, event.snapshot_id, format_list(event.attributes, 3)
    return output.format_time(event.time), _kind(event.kind), *subjects, styled


def _group_row(group: pb.EventGroup) -> tuple[Cell, ...]:
    span = output.format_time(group.first_time), output.format_time(group.last_time)
    return _kind(group.kind), group.pool, group.attribute, group.event_count, *span


_EVENTS = Listing(
    "events",
    ("TIME", "KIND", "POOL", "WORKER", "SNAPSHOT", "ATTRIBUTES", "DETAIL"),
    _row,
    lambda event: event.SerializeToString(),
    append_only=True,
)
_GROUPS = Listing(
    "groups",
    ("KIND", "POOL", "ATTRIBUTE", "EVENTS", "FIRST", "LAST"),
    _group_row,
    lambda group: (group.kind, group.pool, group.attribute),
    "No events.",
)
