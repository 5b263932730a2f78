"""The data that a caller sends to a file or to a command."""

from collections.abc import AsyncGenerator, AsyncIterable, Iterable
from typing import IO, TypeAlias

from rewarm.sdk.backends import Backend

Data: TypeAlias = (
    str | bytes | bytearray | IO[bytes] | IO[str] | Iterable[bytes] | AsyncIterable[bytes]
)
CHUNK_BYTES = 2**20


async def read_chunks(backend: Backend, data: Data) -> AsyncGenerator[bytes, None]:
    """Yield the data in chunks of at most `CHUNK_BYTES`. Text becomes UTF-8."""
    async for piece in _read_pieces(backend, data):
        view = memoryview(piece.encode() if isinstance(piece, str) else piece).cast("B")
        for start in range(0, len(view), CHUNK_BYTES):
            yield bytes(view[start : start + CHUNK_BYTES])


async def _read_pieces(
    backend: Backend, data: Data
) -> AsyncGenerator[str | bytes | bytearray, None]:
    if isinstance(data, str | bytes | bytearray):
        yield data
    elif isinstance(data, AsyncIterable):
        async for chunk in data:
            yield chunk
    # Unlike read, read1 returns what a pipe has so far.
    elif read := getattr(data, "read1", None) or getattr(data, "read", None):
        while piece := await backend.offload(read, CHUNK_BYTES):
            yield piece
        if piece is None:
            raise ValueError("the file is non-blocking and has no data yet; make it blocking")
    else:
        pieces, end = iter(data), object()
        while (piece := await backend.offload(next, pieces, end)) is not end:
            yield piece
