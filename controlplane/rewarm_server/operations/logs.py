"""Streams a sandbox's log across its launches. This never resumes a suspended sandbox."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator

from rewarm import v1 as pb
from rewarm._host import v1 as calls
from rewarm._values.sandboxes import has_ended, is_suspended, output_length
from rewarm.errors import RewarmError
from rewarm_server.operations import suspended
from rewarm_server.operations.context import Namespace
from rewarm_server.sandboxes import records

_POLL_SECONDS = 0.2
# After a loss of the store, a sandbox is unknown until a worker or a reindex has brought it back.
_UNKNOWN_SECONDS = 300


async def stream_logs(
    namespace: Namespace, request: pb.StreamLogsRequest
) -> AsyncGenerator[pb.StreamLogsResponse, None]:
    fleet = await namespace.mirror.latest()
    launch: pb.Sandbox | None
    launch = records.find_record(fleet, request.sandbox_id, request.sandbox_uid).sandbox
    if request.previous:
        launch = records.find_previous(fleet, request.sandbox_id, request.previous)
    sent = 0
    while launch:
        position, continues = 0, is_suspended(launch)
        try:
            async for response in _read(namespace, launch, request.follow):
                continues |= response.is_handed_over
                # Each launch's log starts at position 0, with the tail that it has inherited.
                piece = _skip(response.output, sent - position)
                position += output_length(response.output)
                if position > sent:
                    sent = position
                    yield piece
        except RewarmError:
            # A resume deletes the snapshot that was being read.
            record = (await namespace.mirror.latest()).sandboxes.get(launch.sandbox_id)
            if not (is_suspended(launch) and record and _continues(record.sandbox, launch)):
                raise
        else:
            if not (continues and request.follow and not request.previous):
                return
        launch = await _wait_for_next(namespace, launch)


async def _read(
    namespace: Namespace, launch: pb.Sandbox, follow: bool
) -> AsyncIterator[calls.LogsResponse]:
    location = launch.handover.location if is_suspended(launch) else ""
    request = calls.LogsRequest(launch_id=launch.launch_id, follow=follow, location=location)
    async with suspended.connect(namespace, launch) as client:
        async for response in client.stream(request, calls.LogsResponse):
            yield response


async def _wait_for_next(namespace: Namespace, launch: pb.Sandbox) -> pb.Sandbox | None:
    """Return the launch in which the log goes on, or None if the sandbox ends first.

    Raise NotFound if the sandbox stays unknown.
    """
    known_at = time.monotonic()
    while True:
        if record := namespace.mirror.view.sandboxes.get(launch.sandbox_id):
            known_at = time.monotonic()
        elif time.monotonic() - known_at >= _UNKNOWN_SECONDS:
            raise records.not_found_error(launch.sandbox_id)
        if record and not record.needs_check:
            if _continues(record.sandbox, launch):
                return record.sandbox
            is_over = has_ended(record.sandbox) and not records.has_handed_over(record.sandbox)
            if is_over or not records.is_same_sandbox(record.sandbox, launch):
                return None
        await asyncio.sleep(_POLL_SECONDS)


def _continues(current: pb.Sandbox, launch: pb.Sandbox) -> bool:
    """Return whether the log of `launch` continues in `current`."""
    if not records.is_same_sandbox(current, launch) or records.has_handed_over(current):
        return False
    # A frozen launch counts as suspended while its worker is gone, and may be thawed after all.
    is_thawed = is_suspended(launch) and not current.HasField("handover")
    return is_thawed or current.generation > launch.generation


def _skip(piece: pb.StreamLogsResponse, count: int) -> pb.StreamLogsResponse:
    """Return the piece without its first `count` bytes. It has only one of its three fields."""
    if count <= 0:
        return piece
    lost_bytes = max(0, piece.lost_bytes - count)
    return pb.StreamLogsResponse(
        stdout=piece.stdout[count:], stderr=piece.stderr[count:], lost_bytes=lost_bytes
    )
