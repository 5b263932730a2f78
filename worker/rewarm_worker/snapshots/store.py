"""The store that workers share snapshots through: a folder, or a bucket."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from urllib.parse import unquote, urlsplit

import obstore
from obstore.exceptions import BaseError
from obstore.store import LocalStore, S3Store

from rewarm import v1 as pb
from rewarm.errors import FailedPrecondition, SetupError
from rewarm.host.locations import Location
from rewarm.text import shorten, without_credentials
from rewarm_worker import stored
from rewarm_worker.cache import remove_tree
from rewarm_worker.snapshots import manifests

_PIECE_BYTES, _STALL_SECONDS = 16 * 2**20, 60
_USAGE = "--snapshot-store takes file:///FOLDER or s3://BUCKET/PREFIX, with credentials in AWS_*"


class Store:
    def __init__(self, url: str) -> None:
        parts = urlsplit(url.strip())
        self.url = f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/')}"
        self.folder: Path | None = None
        self._objects: LocalStore | S3Store
        if parts.query or parts.fragment or "@" in parts.netloc or len(self.url) > 1024:
            raise SetupError(_USAGE)
        try:
            if parts.scheme == "file" and not parts.netloc and parts.path.strip("/"):
                self.folder = Path(unquote(parts.path))
                self._objects = LocalStore(self.folder, mkdir=True)
            elif parts.scheme == "s3" and parts.netloc:
                endpoints = (
                    value for key, value in os.environ.items() if key.startswith("AWS_ENDPOINT")
                )
                self._objects = S3Store(
                    parts.netloc,
                    prefix=parts.path.strip("/") or None,
                    client_options={
                        "allow_http": any(each.startswith("http://") for each in endpoints),
                        # For one request. A download is one request, whatever its size.
                        "timeout": "1h",
                    },
                )
            else:
                raise SetupError(_USAGE)
        except (BaseError, OSError) as error:
            raise SetupError(f"cannot use --snapshot-store {self.url}: {_cause(error)}") from None

    async def upload(self, location: Location, path: Path, progress: pb.Progress) -> None:
        async def pieces() -> AsyncIterator[bytes]:
            with path.open("rb") as stream:
                while piece := await asyncio.to_thread(stream.read, _PIECE_BYTES):
                    yield piece
                    progress.done_bytes += len(piece)
                    advanced()

        key, is_small = f"{location.prefix}/{path.name}", path.stat().st_size < _PIECE_BYTES
        async with self._calling() as advanced:
            content = path.read_bytes() if is_small else pieces()
            await obstore.put_async(
                self._objects, key, content, chunk_size=_PIECE_BYTES, max_concurrency=4
            )
            if self.folder:
                # The sandbox is about to end, and must not be lost with the power.
                written = self.folder / key
                await asyncio.to_thread(stored.sync, written, *written.parents[:4])

    async def read(self, location: Location, name: str) -> bytes:
        """A small file."""
        async with self._calling(location, name):
            found = await obstore.get_async(self._objects, f"{location.prefix}/{name}")
            if found.meta["size"] > manifests.MAX_BYTES:
                raise manifests.damaged(location, f"{name} is far too large")
            return bytes(await found.bytes_async())

    async def download(self, location: Location, path: Path, progress: pb.Progress) -> None:
        async with self._calling(location, path.name) as advanced:
            found = await obstore.get_async(self._objects, f"{location.prefix}/{path.name}")
            with path.open("wb") as stream:
                async for piece in found.stream(_PIECE_BYTES):
                    progress.done_bytes += await asyncio.to_thread(stream.write, piece)
                    advanced()

    async def delete(self, location: Location) -> None:
        """The manifest first, so that what is half deleted is no snapshot."""
        keys = [key async for key in self._keys(location.prefix)]
        async with self._calling():
            for key in sorted(keys, key=lambda each: not each.endswith(manifests.NAME)):
                with contextlib.suppress(FileNotFoundError):
                    await obstore.delete_async(self._objects, key)
            if self.folder:
                # With the pieces of any upload that was cut off, which no listing shows.
                folder = self.folder / location.prefix
                await asyncio.to_thread(remove_tree, folder)
                with contextlib.suppress(OSError):
                    folder.parent.rmdir()

    async def locations(self, namespace: str) -> AsyncIterator[Location]:
        """Those that have a manifest, and so are whole."""
        async for key in self._keys(namespace):
            prefix, _, name = key.rpartition("/")
            if name == manifests.NAME and (found := Location.parse(f"{self.url}/{prefix}")):
                yield found

    async def _keys(self, prefix: str) -> AsyncIterator[str]:
        pages = aiter(obstore.list(self._objects, prefix))
        while True:
            async with self._calling():
                if (page := await anext(pages, None)) is None:
                    return
            for entry in page:
                yield entry["path"]

    @contextlib.asynccontextmanager
    async def _calling(
        self, wanted: Location | None = None, name: str = ""
    ) -> AsyncIterator[Callable[[], None]]:
        """Gives what to call after each piece of progress. Without any, the store has stalled."""
        try:
            async with asyncio.timeout(_STALL_SECONDS) as stall:
                yield lambda: stall.reschedule(asyncio.get_running_loop().time() + _STALL_SECONDS)
        except (BaseError, OSError) as error:
            if wanted and isinstance(error, FileNotFoundError):
                raise manifests.damaged(wanted, f"{name} is missing from {self.url}") from None
            message = f"the snapshot store {self.url} failed: {_cause(error) or 'it has stalled'}"
            raise FailedPrecondition("SNAPSHOT_UNREACHABLE", message) from None


def _cause(error: Exception) -> str:
    """Without obstore's dump of its internals, or a server's echo of the request."""
    text = str(error).partition("\n\nDebug source")[0].partition("<?xml")[0]
    return shorten(without_credentials(" ".join(text.split())), 400)
