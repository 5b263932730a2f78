"""Watches directories with a process in the sandbox. worker/init/watcher.c defines its output.

That process holds all of a watch's state, so any replica serves it, and it lasts through a pause.
"""

import asyncio
import contextlib
import posixpath
import secrets
from collections.abc import AsyncGenerator
from signal import SIGKILL
from typing import NamedTuple, Self

from aiohttp import web

from rewarm import v1 as pb
from rewarm._values.text import printable, shorten
from rewarm.errors import Aborted, FailedPrecondition, NotFound, RewarmError
from rewarm_server.gateway.e2b import accounts, files, output
from rewarm_server.gateway.e2b.access import Guest
from rewarm_server.gateway.e2b.fields import Fields
from rewarm_server.gateway.e2b.files import Entries
from rewarm_server.gateway.e2b.views import Json

KEEPALIVE: Json = {"keepalive": {}}
_TYPES = {b"C": "CREATE", b"W": "WRITE", b"A": "CHMOD", b"D": "REMOVE", b"R": "RENAME"}
_MARK, _RECEIPT = b"M", b"K"
# A stream's process ends by itself if its gateway falls silent, as after a crash or a pause.
_IDLE_SECONDS, _PING_SECONDS = 120, 30
# The sandbox writes the records, and could make them of any size and number.
_MAX_RECORD_BYTES, _MAX_POLL_BYTES, _MAX_POLL_EVENTS = 2**16, 2**21, 50_000
_KILL_SECONDS = 5


class _Watch(NamedTuple):
    process_id: str
    path: str
    has_entries: bool

    def to_id(self) -> str:
        return f"{self.process_id}:{self.has_entries:d}:{self.path}"

    @classmethod
    def read(cls, body: Fields) -> Self:
        with body:
            process_id, _, rest = body.text("watcherId").partition(":")
        return cls(process_id, rest[2:], rest.startswith("1"))


async def _start(request: web.Request, guest: Guest, body: Fields, idle_seconds: int) -> _Watch:
    with body:
        path, is_recursive = body.text("path"), body.flag("recursive")
        has_entries = body.flag("includeEntry")
        body.flag("allowNetworkMounts")  # No mount is refused.
    path = (await accounts.find_caller(request, guest)).resolve(path)
    files.check_directory(path, await files.stat_file(guest, path, follow=True))
    command = [*output.WATCHER, path, f"{is_recursive:d}", str(idle_seconds)]
    launch = pb.StartProcessRequest(**guest.ref, command=command, user="root")
    process = (await guest.rpcs.run(launch, pb.StartProcessResponse)).process
    return _Watch(process.process_id, path, has_entries)


async def _records(guest: Guest, watch: _Watch) -> AsyncGenerator[bytes | None]:
    """Yield the watcher's records from the oldest that is kept, and None where some are lost."""
    pending, is_cut, stderr = b"", False, b""
    async with contextlib.aclosing(output.follow(guest, watch.process_id)) as responses:
        async for response in responses:
            if response.lost_bytes:
                pending, is_cut = b"", True
                yield None
            *records, pending = (pending + response.stdout).split(b"\0")
            for record in records[is_cut:]:
                yield record
            is_cut, stderr = is_cut and not records, response.stderr or stderr
            if len(pending) > _MAX_RECORD_BYTES:
                break
    why = shorten(printable(stderr.decode(errors="replace").strip()), 200) or "it was stopped"
    raise NotFound("WATCHER_NOT_FOUND", f"the watch has ended: {why}")


def _lost_error() -> Aborted:
    return Aborted("EVENTS_LOST", "too many changes came at once, and some events were lost")


async def _load_entries(request: web.Request, guest: Guest, watch: _Watch) -> Entries | None:
    if not watch.has_entries:
        return None
    return await Entries.load(guest, await accounts.find_caller(request, guest))


async def _describe(record: bytes, watch: _Watch, entries: Entries | None) -> Json:
    kind, name = _TYPES[record[:1]], record[1:].decode(errors="replace")
    event: Json = {"name": name, "type": f"EVENT_TYPE_{kind}"}
    path = posixpath.join(watch.path, name)
    may_exist = kind not in ("REMOVE", "RENAME")
    if entries and may_exist and (file := await files.find_file(entries.guest, path)):
        event["entry"] = await entries.describe(path, file)
    return event


async def stream(request: web.Request, guest: Guest, body: Fields) -> AsyncGenerator[Json]:
    watch = await _start(request, guest, body, _IDLE_SECONDS)
    pings = asyncio.create_task(_ping(guest, watch))
    try:
        entries = await _load_entries(request, guest, watch)
        async with contextlib.aclosing(_records(guest, watch)) as records:
            async for record in records:
                if record is None:
                    raise _lost_error()
                if record == _MARK:
                    yield {"start": {}}
                elif record[:1] in _TYPES:
                    yield {"filesystem": await _describe(record, watch, entries)}
    finally:
        pings.cancel()
        with contextlib.suppress(RewarmError, TimeoutError):
            async with asyncio.timeout(_KILL_SECONDS):
                await output.signal(guest, watch.process_id, SIGKILL)


async def _ping(guest: Guest, watch: _Watch) -> None:
    while True:
        await asyncio.sleep(_PING_SECONDS)
        with contextlib.suppress(RewarmError):
            await output.write(guest, watch.process_id, b"\0")


async def create(request: web.Request, guest: Guest, body: Fields) -> Json:
    watch = await _start(request, guest, body, idle_seconds=0)
    # Its first record says that the watch has begun.
    async with contextlib.aclosing(_records(guest, watch)) as records:
        await anext(records)
    return {"watcherId": watch.to_id()}


async def poll(request: web.Request, guest: Guest, body: Fields) -> Json:
    """Put a mark in the watcher's output, and return the events before it that no poll has had.

    A receipt for the mark follows once the answer is built, so a poll that fails loses no event.
    """
    watch, mark = _Watch.read(body), _MARK + secrets.token_hex(4).encode()
    # If the watcher has ended, its output says why.
    with contextlib.suppress(FailedPrecondition):
        await output.write(guest, watch.process_id, mark + b"\0")
    changes = await _read_changes(guest, watch, mark)
    events, entries = list[Json](), await _load_entries(request, guest, watch)
    if is_whole := None not in changes and len(changes) <= _MAX_POLL_EVENTS:
        events = [await _describe(record, watch, entries) for record in changes if record]
    await output.write(guest, watch.process_id, _RECEIPT + mark + b"\0")
    if not is_whole:
        raise _lost_error()
    return {"events": events}


async def _read_changes(guest: Guest, watch: _Watch, mark: bytes) -> list[bytes | None]:
    """Return the changes between the last mark that has a receipt, and this mark."""
    changes, positions, start, size = list[bytes | None](), dict[bytes, int](), 0, 0
    async with contextlib.aclosing(_records(guest, watch)) as records:
        while (record := await anext(records)) != mark:
            if (size := size + 1 + len(record or b"")) > _MAX_POLL_BYTES:
                return [None]
            if record is None or record[:1] in _TYPES:
                changes.append(record)
            elif record.startswith(_RECEIPT):
                start = max(start, positions.get(record.removeprefix(_RECEIPT), 0))
            else:
                positions[record] = len(changes)
    return changes[start:]


async def remove(_: web.Request, guest: Guest, body: Fields) -> Json:
    await output.signal(guest, _Watch.read(body).process_id, SIGKILL)
    return {}
