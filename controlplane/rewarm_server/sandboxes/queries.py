"""Finds and watches sandboxes by their metadata."""

import asyncio
from bisect import bisect_left
from collections.abc import AsyncGenerator, Mapping
from functools import partial
from itertools import islice

from rewarm import v1 as pb
from rewarm._values.sandboxes import has_ended
from rewarm_server.fleet.state import Fleet
from rewarm_server.sandboxes import records

# A watch handles this many sandboxes at a time, so that it does not delay other calls.
_BATCH_SIZE = 100


def scan(
    fleet: Fleet, metadata: Mapping[str, str], after: str, limit: int, *, include_ended: bool
) -> tuple[list[str], str]:
    """Return up to `limit` ids that may match, and the last of them if more may follow."""
    ids = list(islice(fleet.sandboxes.ids_after(after, metadata, include_ended), limit))
    return ids, ids[-1] if len(ids) == limit else ""


def matches(sandbox: pb.Sandbox, metadata: Mapping[str, str], *, include_ended: bool) -> bool:
    has_metadata = all(sandbox.metadata.get(key) == value for key, value in metadata.items())
    return has_metadata and (include_ended or not has_ended(sandbox))


async def watch(
    fleet: Fleet, metadata: Mapping[str, str]
) -> AsyncGenerator[pb.WatchSandboxesResponse, None]:
    """Yield the matching sandboxes that have not ended, and then every change to a match.

    The fleet keeps changing while it is listed. So each batch records its last id and the feed's
    position, and an earlier change to a sandbox in that batch is skipped.
    """
    feed, last_ids, listed_at = fleet.sandbox_feed, list[str](), list[int]()
    with feed.watch(partial(records.get, fleet)) as position:
        message, last_id = pb.WatchSandboxesResponse(), ""
        while not message.synced:
            ids, last_id = scan(fleet, metadata, last_id, _BATCH_SIZE, include_ended=False)
            last_ids.append(last_id or "~")  # A tilde sorts after every id.
            listed_at.append(feed.end)
            message = pb.WatchSandboxesResponse(synced=not last_id)
            for sandbox_id in ids:
                sandbox = records.get(fleet, sandbox_id)
                if sandbox and matches(sandbox, metadata, include_ended=False):
                    message.changes.add(sandbox=sandbox)
            if message.changes or message.synced:
                yield message
            await asyncio.sleep(0)
        while True:
            message = pb.WatchSandboxesResponse()
            for encoded in await feed.read(position, _BATCH_SIZE):
                change = pb.SandboxChange.FromString(encoded)
                is_new = position >= listed_at[bisect_left(last_ids, change.sandbox.sandbox_id)]
                if is_new and matches(change.sandbox, metadata, include_ended=True):
                    message.changes.append(change)
                position += 1
            if message.changes:
                yield message
            await asyncio.sleep(0)
