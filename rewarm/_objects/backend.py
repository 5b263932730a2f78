"""The interface that each kind of snapshot store implements, and its stall timeout."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from pathlib import Path
from typing import NamedTuple, Protocol

STALL_SECONDS = 60.0
# To complete a multipart upload, a store may copy the whole object, and shows no progress.
_JOIN_SECONDS, _JOIN_BYTES_PER_SECOND = 15 * 60, 50 * 2**20
_MIB, _SMALLEST_PART_MIB, _MAX_PARTS = 2**20, 16, 10_000
PARALLEL_PARTS = 4
# A request whose progress cannot be seen gets the time that it needs at this rate.
SLOWEST_BYTES_PER_SECOND = 64 * 2**10


class ListedObject(NamedTuple):
    key: str
    modified: float
    size: int


class BackendError(Exception):
    """A call failed. The message has the service's error code, and no secret."""

    def __init__(
        self, message: str, *, is_refusal: bool = False, status: int = 0, code: str = ""
    ) -> None:
        super().__init__(message)
        self.status, self.code = status, code
        self.is_refusal = is_refusal
        """Whether an operator must act. If not, this is an outage, which may end by itself."""


class Watchdog:
    """Tracks the progress of one call. `watch_progress` ends the call when there is none."""

    def __init__(self, on_bytes: Callable[[int], None]) -> None:
        self._on_bytes = on_bytes
        self.reset()

    def reset(self, new_bytes: int = 0, *, extra_seconds: float = 0) -> None:
        """Record progress. `extra_seconds` covers a step whose progress cannot be seen."""
        self.limit = STALL_SECONDS + extra_seconds
        self.deadline = asyncio.get_running_loop().time() + self.limit
        self._on_bytes(new_bytes)


@contextlib.asynccontextmanager
async def watch_progress(
    on_bytes: Callable[[int], None] = lambda _: None,
) -> AsyncIterator[Watchdog]:
    """Cancel the block, and raise BackendError, if it stalls."""
    loop, watchdog = asyncio.get_running_loop(), Watchdog(on_bytes)
    timer: asyncio.TimerHandle

    def poll() -> None:
        nonlocal timer
        if (left := watchdog.deadline - loop.time()) > 0:
            timer = loop.call_later(min(left, STALL_SECONDS), poll)
        else:
            timeout.reschedule(0)

    timer = loop.call_later(STALL_SECONDS, poll)
    try:
        async with asyncio.timeout(None) as timeout:
            yield watchdog
    except TimeoutError:
        if not timeout.expired():
            raise
        raise BackendError(f"it has stalled, with no progress for {watchdog.limit:.0f} s") from None
    finally:
        timer.cancel()


def part_bytes(size: int) -> int:
    """Return the size of an upload's parts, of which S3 and GCS take at most 10,000."""
    return max(_SMALLEST_PART_MIB, -(-size // (_MAX_PARTS * _MIB))) * _MIB


def join_seconds(size: int) -> float:
    """Return how long a store may take to complete a multipart upload."""
    return _JOIN_SECONDS + size / _JOIN_BYTES_PER_SECOND


class Backend(Protocol):
    """A folder or bucket. Its failures raise BackendError, and a missing bucket is one of them."""

    async def put(self, key: str, content: bytes) -> None: ...

    async def upload(self, key: str, path: Path, watchdog: Watchdog) -> None:
        """Store a file, whole or not at all."""

    def read(self, key: str) -> AsyncGenerator[bytes]:
        """Yield an object's bytes as they arrive. Raise FileNotFoundError if it is missing."""

    async def size(self, key: str) -> int | None: ...

    async def delete(self, key: str) -> None:
        """Delete an object, if it exists."""

    def list(self, prefix: str, after: str = "") -> AsyncIterator[list[ListedObject]]:
        """Yield pages of the objects under `prefix/` whose names there sort after `after`."""

    async def abort_uploads(self, prefix: str) -> None:
        """Delete the parts of interrupted uploads under a prefix whose objects are deleted."""

    async def aclose(self) -> None: ...
