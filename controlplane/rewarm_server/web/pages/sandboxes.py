"""The list of sandboxes, and one sandbox with its launches."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from google.protobuf.timestamp_pb2 import Timestamp

from rewarm import v1 as pb
from rewarm._values.text import quote
from rewarm._values.times import seconds
from rewarm.errors import InvalidArgument
from rewarm_server import validation
from rewarm_server.sandboxes import queries, records
from rewarm_server.web import paging
from rewarm_server.web.pages import events
from rewarm_server.web.params import parse_enum
from rewarm_server.web.visit import Context, Visit

# No index has the state, so a page stops after this many records, and links to the rest.
MAX_SCANNED = 10_000

_ARRIVALS = {
    pb.EVENT_KIND_SANDBOX_RESUMED: pb.START_KIND_WARM,
    pb.EVENT_KIND_SANDBOX_MOVED: pb.START_KIND_WARM,
    pb.EVENT_KIND_SANDBOX_REBOOTED: pb.START_KIND_FILES,
}
# An arrival's event names the worker that the sandbox has left only in its text.
_SOURCE = re.compile(r'worker "([^"]+)"')


class Launch(NamedTuple):
    """One stay of a sandbox on one worker. What is not on record is empty."""

    worker_id: str
    start: int = pb.START_KIND_UNSPECIFIED
    time: Timestamp | None = None
    cause: str = ""


async def load_list(visit: Visit) -> Context:
    fleet, params = visit.fleet, visit.params
    state, metadata = parse_enum("state", params.state, pb.SandboxState), _parse(params.metadata)

    def ids_after(after: str) -> Iterator[str]:
        return fleet.sandboxes.ids_after(after, metadata, include_ended=bool(state))

    def read(after: str) -> Iterator[tuple[str, pb.Sandbox | None]]:
        for sandbox_id in paging.with_prefix(params.id, ids_after, after):
            sandbox = records.get(fleet, sandbox_id)
            if (
                sandbox
                and state in (0, sandbox.state)
                and queries.matches(sandbox, metadata, include_ended=bool(state))
            ):
                yield sandbox_id, visit.redacted(sandbox)
            else:
                yield sandbox_id, None

    return {"fleet": fleet, "found": await paging.search(read, params.after, max_keys=MAX_SCANNED)}


async def load_one(visit: Visit) -> Context:
    sandbox_id = validation.check_id("id", visit.params.id)
    sandbox = visit.redacted(records.find(visit.fleet, sandbox_id))
    found = await events.find(visit, lambda event: event.sandbox_id == sandbox_id)
    return {"sandbox": sandbox, "launches": list_launches(sandbox, found.items), "events": found}


def list_launches(sandbox: pb.Sandbox, newest_first: Sequence[pb.Event]) -> list[Launch]:
    """Return a sandbox's launches, the latest first.

    Its record has only the latest. Each resume, move and reboot has left an event, which also names
    the worker before it. The first launch leaves none.
    """
    since = seconds(sandbox.create_time)
    current = [event for event in newest_first if seconds(event.time) >= since]
    arrival = next((event for event in current if event.kind in _ARRIVALS), None)
    suspend = next((it for it in current if it.kind == pb.EVENT_KIND_SANDBOX_SUSPENDED), pb.Event())
    cause = arrival.detail if arrival else sandbox.cold_reason
    worker_id = sandbox.worker_id or suspend.worker_id
    launches = [Launch(worker_id, sandbox.start, sandbox.create_time, cause)]
    if not sandbox.resumed_snapshot_id:
        return launches
    earlier = [event for event in newest_first[len(current) :] if event.kind in _ARRIVALS]
    # Older events belong to another sandbox that had the same id.
    del earlier[max(0, sandbox.generation - 2) :]
    launches += [Launch(it.worker_id, _ARRIVALS[it.kind], it.time, it.detail) for it in earlier]
    if source := _SOURCE.search(launches[-1].cause):
        is_first = len(launches) + 1 == sandbox.generation
        is_cold = is_first and not (sandbox.snapshot_id or sandbox.template_id)
        launches.append(Launch(source[1], pb.START_KIND_COLD if is_cold else 0))
    return launches


def _parse(metadata: str) -> dict[str, str]:
    key, equals, value = metadata.partition("=")
    if metadata and not equals:
        raise InvalidArgument.of([("metadata", f"{quote(metadata)} is not KEY=VALUE")])
    return {key: value} if metadata else {}
