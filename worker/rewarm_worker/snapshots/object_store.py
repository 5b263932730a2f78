"""Reads and writes the objects of a snapshot store, which is a folder or a bucket."""

import asyncio
import contextlib
import hashlib
import os
import re
import secrets
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path
from urllib.parse import unquote, urlsplit

import obstore
import tenacity
from obstore.exceptions import BaseError
from obstore.store import LocalStore, S3Store

from rewarm import v1 as pb
from rewarm._values.ids import is_id
from rewarm._values.text import redact_secrets, shorten
from rewarm.errors import FailedPrecondition, SetupError
from rewarm_worker.system import disk, records
from rewarm_worker.system.cache import remove_tree

_PIECE_BYTES, _STALL_SECONDS = 16 * 2**20, 60
_MAX_READ_BYTES = 8 * 2**20
_ID_FILE, _ID_SECONDS = ".rewarm-store", 15
_REFUSAL = re.compile(r"\b(400 Bad Request|401 Unauthorized|403 Forbidden|404 Not Found)")
_USAGE = "--snapshot-store takes file:///FOLDER or s3://BUCKET/PREFIX, with credentials in AWS_*"


class ObjectStore:
    """A snapshot store. Its failures raise SNAPSHOT_UNREACHABLE; a missing object does not."""

    def __init__(self, url: str) -> None:
        parts = urlsplit(url.strip())
        self.url = f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/')}"
        self.id = ""
        """Distinguishes a folder from others with the same URL, and from an empty mount point."""
        self.folder: Path | None = None
        self._refused_namespace = self._refusal = ""
        self._remembered_id = Path()
        self._reading_id: asyncio.Future[str] | None = None
        self._objects: LocalStore | S3Store
        if parts.query or parts.fragment or "@" in parts.netloc or len(self.url) > 1024:
            raise SetupError(_USAGE)
        try:
            if parts.scheme == "file" and not parts.netloc and parts.path.strip("/"):
                self.folder = Path(unquote(parts.path))
                self._objects = LocalStore(self.folder, mkdir=True, automatic_cleanup=True)
            elif parts.scheme == "s3" and parts.netloc:
                urls = [os.environ[key] for key in os.environ if key.startswith("AWS_ENDPOINT")]
                self._objects = S3Store(
                    parts.netloc,
                    prefix=parts.path.strip("/") or None,
                    client_options={
                        "allow_http": any(endpoint.startswith("http://") for endpoint in urls),
                        # This limits one request, and a download of any size is one request.
                        "timeout": "1h",
                    },
                )
            else:
                raise SetupError(_USAGE)
        except (BaseError, OSError) as error:
            raise SetupError(f"cannot use --snapshot-store {self.url}: {_cause(error)}") from None

    def identify(self, remember_in: Path) -> None:
        """Read or create a folder's id, and keep a copy of it to detect an unmount."""
        if self.folder is None:
            return
        path = self.folder / _ID_FILE
        url_digest = hashlib.sha256(self.url.encode()).hexdigest()[:16]
        self._remembered_id = remember_in / f"store-{url_digest}"
        try:
            if not self._remembered_id.exists():
                with contextlib.suppress(FileExistsError), path.open("x") as stream:
                    stream.write(secrets.token_hex(8))
                    stream.flush()
                    records.sync(path, self.folder)
            self.id = _read_id(self._remembered_id if self._remembered_id.exists() else path)
        except (OSError, ValueError) as error:
            raise SetupError(f"cannot use --snapshot-store {self.url}: {_cause(error)}") from None
        records.write_if_changed(self._remembered_id, self.id)

    async def why_unusable(self) -> str:
        """Return why the snapshot store needs an operator's attention, or "" if it does not."""
        if self._refused_namespace:
            try:
                await anext(self.list(f"{self._refused_namespace}/.uploads"), None)
            except FailedPrecondition:
                return f"the snapshot store {self.url} answers {self._refusal}; check AWS_*"
            self._refused_namespace = ""
        return await self._why_not_mounted()

    async def _why_not_mounted(self) -> str:
        if not (self.folder and self.id):
            return ""
        # Callers share one read, since each would leave a thread behind on a mount that hangs.
        if self._reading_id is None or self._reading_id.done():
            self._reading_id = asyncio.ensure_future(asyncio.to_thread(_try_read_id, self.folder))
        await asyncio.wait([reading := self._reading_id], timeout=_ID_SECONDS)
        if not reading.done():
            return f"the snapshot store {self.url} does not answer"
        if reading.result() == self.id:
            return ""
        return (
            f"the snapshot store {self.url} is not mounted, or has been replaced: its {_ID_FILE} "
            f"does not hold {self.id}; mount it, or else delete {self._remembered_id}, restart the "
            "worker and run `rewarm snapshot reindex`"
        )

    async def put(self, key: str, content: bytes = b"") -> None:
        async with self._guard(key):
            await obstore.put_async(self._objects, key, content)
            await self._sync(key)

    async def upload(self, key: str, path: Path, progress: pb.Progress) -> None:
        async def pieces() -> AsyncIterator[bytes]:
            with path.open("rb") as stream:
                while piece := await asyncio.to_thread(stream.read, _PIECE_BYTES):
                    yield piece
                    progress.done_bytes += len(piece)
                    reset_timeout()

        async with self._guard(key) as reset_timeout:
            content = path.read_bytes() if path.stat().st_size < _PIECE_BYTES else pieces()
            await obstore.put_async(
                self._objects, key, content, chunk_size=_PIECE_BYTES, max_concurrency=4
            )
            await self._sync(key)

    async def read(self, key: str) -> bytes | None:
        """Read a small object, or return None. An oversized one reads as empty, so as damaged."""
        async with self._guard(key):
            with contextlib.suppress(FileNotFoundError):
                found = await obstore.get_async(self._objects, key)
                is_small = found.meta["size"] <= _MAX_READ_BYTES
                return bytes(await found.bytes_async()) if is_small else b""
        return None

    async def download(self, key: str, path: Path, progress: pb.Progress) -> bool:
        """Write the object to a file. Return False if it is missing."""
        async with self._guard(key) as reset_timeout:
            with contextlib.suppress(FileNotFoundError):
                found = await obstore.get_async(self._objects, key)
                with _writing_locally(), path.open("wb") as stream:
                    async for piece in found.stream(_PIECE_BYTES):
                        progress.done_bytes += await asyncio.to_thread(stream.write, piece)
                        reset_timeout()
                return True
        return False

    async def size(self, key: str) -> int | None:
        async with self._guard(key):
            with contextlib.suppress(FileNotFoundError):
                return (await obstore.head_async(self._objects, key))["size"]
        return None

    async def has(self, key: str) -> bool:
        return await self.size(key) is not None

    async def delete(self, key: str) -> None:
        async with self._guard(key):
            with contextlib.suppress(FileNotFoundError):
                await obstore.delete_async(self._objects, key)
            await self._sync(key)

    async def delete_all(self, prefix: str) -> None:
        for name in [name async for name, _ in self.list(prefix)]:
            await self.delete(f"{prefix}/{name}")
        if self.folder:
            # Also remove the parts of interrupted uploads, which no listing shows.
            async with self._guard(prefix):
                await asyncio.to_thread(_remove_folder, self.folder / prefix)

    async def list(self, prefix: str) -> AsyncIterator[tuple[str, float]]:
        """Yield each object's name below the prefix, and its modification time."""
        pages = aiter(obstore.list(self._objects, prefix))
        while True:
            async with self._guard(prefix):
                if (page := await anext(pages, None)) is None:
                    return
            for entry in page:
                yield entry["path"].removeprefix(f"{prefix}/"), entry["last_modified"].timestamp()

    async def _sync(self, key: str) -> None:
        """Flush a change to a folder store, so that it survives a power loss."""
        if self.folder:
            for path in (Path(key), *Path(key).parents):
                with contextlib.suppress(FileNotFoundError):
                    await asyncio.to_thread(records.sync, self.folder / path)

    @contextlib.asynccontextmanager
    async def _guard(self, key: str) -> AsyncIterator[Callable[[], None]]:
        """Guard a call, mapping its errors. Yield a callback that resets the stall timeout."""
        try:
            async with asyncio.timeout(_STALL_SECONDS) as stall:
                await self._check_mounted()
                yield lambda: stall.reschedule(asyncio.get_running_loop().time() + _STALL_SECONDS)
                await self._check_mounted()
        except (BaseError, OSError) as error:
            # Remember only refusals: an outage ends by itself, and holders can still restore.
            if isinstance(error, BaseError) and (refusal := _REFUSAL.search(str(error))):
                self._refused_namespace, self._refusal = key.partition("/")[0], refusal[0]
            message = f"the snapshot store {self.url} failed: {_cause(error) or 'it has stalled'}"
            raise FailedPrecondition("SNAPSHOT_UNREACHABLE", message) from None

    async def _check_mounted(self) -> None:
        if why := await self._why_not_mounted():
            raise FailedPrecondition("SNAPSHOT_UNREACHABLE", why)


def _try_read_id(folder: Path) -> str:
    with contextlib.suppress(OSError, ValueError):
        return (folder / _ID_FILE).read_text().strip()
    return ""


# Retry, since another worker may have created the file and not written it yet.
@tenacity.retry(
    retry=tenacity.retry_if_exception_type(ValueError),
    wait=tenacity.wait_fixed(0.05),
    stop=tenacity.stop_after_delay(2),
    reraise=True,
)
def _read_id(path: Path) -> str:
    if not is_id(found := path.read_text().strip()):
        raise ValueError(f"{path} is damaged (it holds no id)")
    return found


@contextlib.contextmanager
def _writing_locally() -> Iterator[None]:
    """Report a full local disk as DISK_FULL, and not as a failure of the snapshot store."""
    try:
        yield
    except OSError as error:
        if disk.is_full(error):
            raise disk.full_error("download a snapshot") from None
        raise


def _remove_folder(folder: Path) -> None:
    remove_tree(folder)
    with contextlib.suppress(OSError):
        folder.parent.rmdir()


def _cause(error: Exception) -> str:
    """Return an error's text, without obstore's debug dump or the server's echo of the request."""
    text = str(error).partition("\n\nDebug source")[0].partition("<?xml")[0]
    return shorten(redact_secrets(" ".join(text.split()).removesuffix(":")), 400)
