"""Reads or writes one file, and continues after a checkpoint, a move or a worker's restart."""

import itertools
from collections.abc import AsyncGenerator, Callable

from rewarm import v1 as pb
from rewarm.errors import Unavailable
from rewarm.sdk.backends import Backend, closing
from rewarm.sdk.data import Data, read_chunks, to_repeatable

MAX_ATTEMPTS = 5
_INTERRUPTIONS = {
    *("SANDBOX_CONNECTION_LOST", "SANDBOX_MOVING", "WRITE_INTERRUPTED", "WORKER_UNREACHABLE")
}


async def read_file(backend: Backend, request: pb.ReadFileRequest) -> AsyncGenerator[bytes, None]:
    """Yield a file's chunks. After an interruption, continue unless the file has changed."""
    start, opened = request.offset, pb.FileInfo()
    for attempt in itertools.count(1):
        try:
            async with closing(backend.client.read_file(request)) as responses:
                async for response in responses:
                    if response.HasField("file"):
                        if request.offset > start:
                            _check_unchanged(opened, response.file)
                        opened = response.file
                    if response.data:
                        request.offset += len(response.data)
                        yield response.data
            return
        except Unavailable as error:
            if not _may_repeat(error, attempt):
                raise


async def write_file(
    backend: Backend,
    header: pb.WriteFileRequest,
    data: Data,
    on_progress: Callable[[int], object] | None = None,
) -> pb.FileInfo:
    """Write a file. After an interruption, start again if the data can be read again."""
    repeat, reported, attempt = to_repeatable(data), 0, 1

    async def requests() -> AsyncGenerator[pb.WriteFileRequest, None]:
        nonlocal reported
        sent = 0
        yield header
        async for chunk in read_chunks(backend, repeat() if repeat else data):
            yield pb.WriteFileRequest(data=chunk)
            sent += len(chunk)
            if on_progress and sent > reported:
                on_progress(sent - reported)
                reported = sent

    while True:
        try:
            return (await backend.client.write_file(requests())).file
        except Unavailable as error:
            if not (repeat and _may_repeat(error, attempt)):
                raise
        attempt += 1


def _may_repeat(error: Unavailable, attempt: int) -> bool:
    return error.reason in _INTERRUPTIONS and attempt < MAX_ATTEMPTS


def _check_unchanged(before: pb.FileInfo, after: pb.FileInfo) -> None:
    """Raise if the rest of the file may not belong with the part that has been read."""
    if (before.size_bytes, before.modify_time) != (after.size_bytes, after.modify_time):
        message = "the read was interrupted, and the file has changed since it began; read it again"
        raise Unavailable("READ_INTERRUPTED", message)
