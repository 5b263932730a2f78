"""Limits on open streams. A stream uses memory for as long as its caller keeps it open."""

import contextlib
from collections.abc import Iterator

from rewarm.errors import OVERLOADED, ResourceExhausted

# One token can use a third of each limit, and one namespace half.
MAX_STREAMS = 6000
MAX_HEARTBEAT_STREAMS = 360_000
# This limits calls whose request has not arrived yet, which are open streams too.
MAX_UNREAD = 30_000
# A stream keeps its request in memory, so it counts once more per 256 KiB of request.
_BYTES_PER_STREAM = 256 * 2**10
# A file transfer counts as a request of at least this size, for the chunks that it buffers.
TRANSFER_BYTES = 2**20


class StreamLimit:
    """Counts one kind of stream, so that no token and no namespace can crowd out the others."""

    def __init__(
        self, limit: int, what: str = "open streams", whose: str = "with this token"
    ) -> None:
        self._limit = limit
        self._what, self._whose = what, whose
        # Every call passes through here, and a Counter is several times slower.
        self._open: dict[tuple[str, ...], int] = {}

    @contextlib.contextmanager
    def acquire(self, namespace: str, token_id: str, request_bytes: int = 0) -> Iterator[None]:
        """Count an open stream three times: in total, for its namespace and for its token."""
        counts, scopes = self._open, ((), (namespace,), (namespace, token_id))
        if sum(map(counts.get, scopes, (0, 0, 0))) >= self._limit:
            message = (
                f"this replica has too many {self._what}, {counts.get(scopes[-1], 0):,} of them "
                f"{self._whose}; close some, or retry with backoff"
            )
            raise ResourceExhausted(OVERLOADED, message)
        weight = 1 + request_bytes // _BYTES_PER_STREAM
        for scope in scopes:
            counts[scope] = counts.get(scope, 0) + weight
        try:
            yield
        finally:
            for scope in scopes:
                if left := counts.pop(scope) - weight:
                    counts[scope] = left
