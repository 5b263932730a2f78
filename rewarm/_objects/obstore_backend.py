"""A folder, or a bucket on Google Cloud Storage or Azure, through obstore."""

import asyncio
import contextlib
import re
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from pathlib import Path

import obstore
from obstore.exceptions import BaseError
from obstore.store import AzureStore, GCSStore, LocalStore

from rewarm._objects import backend, errors
from rewarm._objects.backend import BackendError, ListedObject, Watchdog

_FOLDER_READ_BYTES = 16 * 2**20
_MISSING_BUCKET = "NoSuchBucket", "ContainerNotFound"


class ObstoreBackend:
    def __init__(self, objects: LocalStore | GCSStore | AzureStore) -> None:
        self._objects = objects
        self._is_folder = isinstance(objects, LocalStore)

    async def put(self, key: str, content: bytes) -> None:
        with translating_errors():
            await obstore.put_async(self._objects, key, content, use_multipart=False)

    async def upload(self, key: str, path: Path, watchdog: Watchdog) -> None:
        size = path.stat().st_size
        step = backend.part_bytes(size)
        in_flight = 0 if self._is_folder else min(size, (backend.PARALLEL_PARTS + 1) * step)
        transfer_seconds = in_flight / backend.SLOWEST_BYTES_PER_SECOND

        async def pieces() -> AsyncIterator[bytes]:
            with path.open("rb") as stream:
                while piece := await asyncio.to_thread(stream.read, step):
                    watchdog.reset(len(piece), extra_seconds=transfer_seconds)
                    yield piece
            watchdog.reset(extra_seconds=transfer_seconds + backend.join_seconds(size))

        if size < step:
            watchdog.reset(extra_seconds=transfer_seconds)
            await self.put(key, await asyncio.to_thread(path.read_bytes))
            watchdog.reset(size)
            return
        with translating_errors():
            await obstore.put_async(
                self._objects,
                key,
                pieces(),
                chunk_size=step,
                max_concurrency=backend.PARALLEL_PARTS,
            )

    async def read(self, key: str) -> AsyncGenerator[bytes]:
        with translating_errors(may_be_missing=True):
            found = await obstore.get_async(self._objects, key)
            async for piece in found.stream(_FOLDER_READ_BYTES if self._is_folder else 2**16):
                yield bytes(piece)

    async def size(self, key: str) -> int | None:
        # The reply to a HEAD has no error code, so a missing bucket would read as a missing key.
        with contextlib.suppress(FileNotFoundError), translating_errors(may_be_missing=True):
            return (await obstore.get_async(self._objects, key)).meta["size"]
        return None

    async def delete(self, key: str) -> None:
        with contextlib.suppress(FileNotFoundError), translating_errors(may_be_missing=True):
            await obstore.delete_async(self._objects, key)

    async def list(self, prefix: str, after: str = "") -> AsyncIterator[list[ListedObject]]:
        offset = f"{prefix}/{after}" if after else None
        with translating_errors():
            async for page in obstore.list(self._objects, prefix, offset=offset):
                yield [
                    ListedObject(entry["path"], entry["last_modified"].timestamp(), entry["size"])
                    for entry in page
                ]

    async def abort_uploads(self, prefix: str) -> None:
        """Do nothing, since obstore cannot list uploads."""

    async def aclose(self) -> None:
        """Do nothing: obstore closes its connections itself."""


@contextlib.contextmanager
def translating_errors(*, may_be_missing: bool = False) -> Iterator[None]:
    try:
        yield
    except (BaseError, OSError) as error:
        failure = _parse_error(str(error).partition("\n\nDebug source")[0])
        is_missing = isinstance(error, FileNotFoundError) and failure.code not in _MISSING_BUCKET
        if may_be_missing and is_missing:
            raise
        raise failure from None


def _parse_error(text: str) -> BackendError:
    """Pick the status and code out of obstore's text, which ends with the whole response."""
    if not (status := re.search(r"status code: (\d{3})", text)):
        return BackendError(errors.redact(text))
    code, message = (re.search(f"<{tag}>([^<]*)|$", text) for tag in ("Code", "Message"))
    return errors.from_response(
        int(status[1]), (code and code[1]) or "", (message and message[1]) or ""
    )
