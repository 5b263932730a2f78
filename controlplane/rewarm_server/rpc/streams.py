"""Limits on open streams. A stream uses memory for as long as its caller keeps it open."""

import contextlib
from collections import Counter
from collections.abc import Iterator

from rewarm.errors import OVERLOADED, ResourceExhausted

# One token can use a third of each limit, and one namespace half.
MAX_STREAMS = 6000
MAX_HEARTBEAT_STREAMS = 360_000
# This limits calls whose request has not arrived yet, which are open streams too.
MAX_UNREAD = 30_000
# A stream keeps its request in memory, so it counts once more per 256 KiB of request.
_BYTES_PER_STREAM = 256 * 2**10


class StreamLimit:
    """Counts one kind of stream, so that no token and no namespace can crowd out the others."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._open = Counter[tuple[str, ...]]()

    @contextlib.contextmanager
    def acquire(self, namespace: str, token_id: str, request_bytes: int = 0) -> Iterator[None]:
        """Count an open stream three times: in total, for its namespace and for its token."""
        scopes = (), (namespace,), (namespace, token_id)
        if sum(self._open[scope] for scope in scopes) >= self._limit:
            message = (
                f"this replica has too many open streams, {self._open[scopes[-1]]:,} of them "
                "with this token; close some, or retry with backoff"
            )
            raise ResourceExhausted(OVERLOADED, message)
        weight = 1 + request_bytes // _BYTES_PER_STREAM
        self._open.update(dict.fromkeys(scopes, weight))
        try:
            yield
        finally:
            for scope in scopes:
                self._open[scope] -= weight
                if not self._open[scope]:
                    del self._open[scope]
