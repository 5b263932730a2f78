"""Reads and writes the objects of a snapshot store, which is a folder or a bucket."""

import asyncio
import contextlib
import hashlib
import secrets
from collections.abc import AsyncIterator, Iterator
from functools import partial
from pathlib import Path

import structlog
import tenacity

from rewarm import v1 as pb
from rewarm._objects import probe
from rewarm._objects.backend import (
    SLOWEST_BYTES_PER_SECOND,
    BackendError,
    ListedObject,
    Watchdog,
    watch_progress,
)
from rewarm._objects.urls import StoreUrl, open_backend
from rewarm._system import tasks
from rewarm._values.ids import is_id
from rewarm.errors import FailedPrecondition, SetupError
from rewarm_worker.snapshots import folder_copies
from rewarm_worker.system import disk, file_ops

log = structlog.get_logger()

_MAX_READ_BYTES = 8 * 2**20
_PARALLEL_DELETES = 8
_ID_FILE, _ID_SECONDS = ".rewarm-store", 15
_FIRST_PROBE_WAIT, _LONGEST_PROBE_PAUSE = 3.0, 15.0


class ObjectStore:
    """A snapshot store. Its failures raise SNAPSHOT_UNREACHABLE; a missing object does not."""

    def __init__(self, url: str) -> None:
        parsed = StoreUrl.parse(url)
        self.url, self.folder = str(parsed), parsed.folder
        self.id = ""
        """Distinguishes a folder from others with the same URL, and from an empty mount point."""
        self._backend = open_backend(parsed)
        self._remembered_id = Path()
        self._reading_id: asyncio.Future[str] | None = None
        self._probing: asyncio.Task[None] | None = None
        self._has_probed = asyncio.Event()
        self._probe_key = probe.new_probe_key()
        self._problem = ""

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
                    file_ops.sync(path, self.folder)
            self.id = _read_id(self._remembered_id if self._remembered_id.exists() else path)
        except (OSError, ValueError) as error:
            raise SetupError(f"cannot use --snapshot-store {self.url}: {error}") from None
        file_ops.write_if_changed(self._remembered_id, self.id)

    @contextlib.asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        """Probe the snapshot store in the background, and close its connections afterwards."""
        self._problem = f"the snapshot store {self.url} has not answered yet"
        self._start_probing("")
        timer = asyncio.get_running_loop().call_later(_FIRST_PROBE_WAIT, self._has_probed.set)
        try:
            yield
        finally:
            timer.cancel()
            if self._probing:
                self._probing.cancel()
            await self._backend.aclose()

    async def why_unusable(self) -> str:
        """Return why the snapshot store serves no restores, or "" if it does."""
        if self._problem:
            # Wait briefly, so that a worker with a healthy store never registers as cold-only.
            await self._has_probed.wait()
        return await self._why_not_mounted() or self._problem

    def _start_probing(self, namespace: str) -> None:
        if self._probing is None or self._probing.done():
            self._probing = asyncio.create_task(self._probe_until_usable(namespace))

    async def _probe_until_usable(self, namespace: str) -> None:
        key, pause, has_failed = f"{namespace}/{self._probe_key}".lstrip("/"), 0.5, False
        while problem := await self._why_not_mounted() or await self._why_inaccessible(key):
            if not has_failed:
                log.error("taking cold starts only", reason=problem)
            self._problem, has_failed = problem, True
            self._has_probed.set()
            await asyncio.sleep(pause := min(1.5 * pause, _LONGEST_PROBE_PAUSE))
        if has_failed:
            log.info("the snapshot store is usable again", url=self.url)
        self._problem = ""
        self._has_probed.set()

    async def _why_inaccessible(self, key: str) -> str:
        try:
            await probe.check_access(self._backend, key)
        except probe.ReadOnlyError as error:
            log.error("the snapshot store serves only restores", url=self.url, reason=str(error))
        except (BackendError, OSError) as error:
            return f"the snapshot store {self.url} failed: {error}"
        return ""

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
        async with self._guard(key) as watchdog:
            watchdog.reset(extra_seconds=len(content) // SLOWEST_BYTES_PER_SECOND)
            await self._backend.put(key, content)
            await self._sync(key)

    async def put_revision(self, prefix: str, name: str, content: bytes) -> None:
        """Store one revision of an object, and delete those whose names sort before it.

        Readers take the last name. So a write that arrives late cannot replace a newer one.
        """
        await self.put(f"{prefix}/{name}", content)
        for earlier in [other async for other, _ in self.list(prefix) if other < name]:
            await self.delete(f"{prefix}/{earlier}")

    async def upload(self, key: str, path: Path, progress: pb.Progress) -> None:
        async with self._guard(key, progress) as watchdog:
            if (
                self.folder
                and (await asyncio.to_thread(path.stat)).st_size > folder_copies.STEP_BYTES
            ):
                await folder_copies.publish(path, self.folder / key, watchdog)
            else:
                await self._backend.upload(key, path, watchdog)
            await self._sync(key)

    async def read(self, key: str, max_bytes: int = _MAX_READ_BYTES) -> bytes | None:
        """Read a small object, or return None. An oversized one reads as empty, so as damaged."""
        content, size = [], 0
        async with (
            self._guard(key) as watchdog,
            contextlib.aclosing(self._backend.read(key)) as pieces,
        ):
            with contextlib.suppress(FileNotFoundError):
                async for piece in pieces:
                    watchdog.reset()
                    content.append(piece)
                    if (size := size + len(piece)) > max_bytes:
                        return b""
                return b"".join(content)
        return None

    async def download(self, key: str, path: Path, progress: pb.Progress) -> bool:
        """Write the object to a file. Return False if it is missing."""
        if self.folder and (await self.size(key) or 0) > folder_copies.STEP_BYTES:
            async with self._guard(key, progress) as watchdog:
                with _writing_locally():
                    await folder_copies.copy(self.folder / key, path, watchdog)
            return True
        async with (
            self._guard(key, progress) as watchdog,
            contextlib.aclosing(self._backend.read(key)) as pieces,
        ):
            try:
                piece = await anext(pieces, b"")
            except FileNotFoundError:
                return False
            with _writing_locally(), path.open("wb") as stream:
                while piece:
                    watchdog.reset(await asyncio.to_thread(stream.write, piece))
                    piece = await anext(pieces, b"")
        return True

    async def size(self, key: str) -> int | None:
        async with self._guard(key):
            return await self._backend.size(key)

    async def has(self, key: str) -> bool:
        return await self.size(key) is not None

    async def delete(self, key: str) -> None:
        async with self._guard(key):
            await self._backend.delete(key)
            await self._sync(key)

    async def delete_all(self, prefix: str) -> None:
        deletions = [partial(self.delete, found.key) async for found in self._list(prefix)]
        await tasks.run_limited(_PARALLEL_DELETES, deletions)
        # Also remove the parts of interrupted uploads, which no listing shows.
        async with self._guard(prefix):
            await self._backend.abort_uploads(prefix)
            if self.folder:
                await asyncio.to_thread(_remove_folder, self.folder / prefix)

    async def list(self, prefix: str, after: str = "") -> AsyncIterator[tuple[str, float]]:
        """Yield each name below the prefix that sorts after `after`, and its modification time."""
        async for found in self._list(prefix, after):
            yield found.key.removeprefix(f"{prefix}/"), found.modified

    async def total_size(self, prefix: str) -> int:
        return sum([found.size async for found in self._list(prefix)])

    async def _list(self, prefix: str, after: str = "") -> AsyncIterator[ListedObject]:
        pages = self._backend.list(prefix, after)
        while True:
            async with self._guard(prefix):
                if (page := await anext(pages, None)) is None:
                    return
            for found in page:
                yield found

    async def _sync(self, key: str) -> None:
        """Flush a change to a folder store, so that it survives a power loss."""
        if self.folder:
            await asyncio.to_thread(_sync_with_parents, self.folder, Path(key))

    @contextlib.asynccontextmanager
    async def _guard(
        self, key: str, progress: pb.Progress | None = None
    ) -> AsyncIterator[Watchdog]:
        """Guard a call against a stall and an unmount, and map its errors."""

        def count(new_bytes: int) -> None:
            if progress is not None and new_bytes:
                progress.done_bytes += new_bytes

        try:
            async with watch_progress(count) as watchdog:
                await self._check_mounted()
                yield watchdog
                await self._check_mounted()
        except (BackendError, OSError) as error:
            # Probe only after a refusal: an outage ends by itself, and holders can still restore.
            if isinstance(error, BackendError) and error.is_refusal:
                self._start_probing(key.partition("/")[0])
            message = f"the snapshot store {self.url} failed: {error}"
            raise FailedPrecondition("SNAPSHOT_UNREACHABLE", message) from None

    async def _check_mounted(self) -> None:
        if why := await self._why_not_mounted():
            raise FailedPrecondition("SNAPSHOT_UNREACHABLE", why)


def _sync_with_parents(folder: Path, key: Path) -> None:
    for path in (key, *key.parents):
        with contextlib.suppress(FileNotFoundError):
            file_ops.sync(folder / path)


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
    file_ops.remove_tree(folder)
    with contextlib.suppress(OSError):
        folder.parent.rmdir()
