"""Limits on open streams, each of which holds memory for as long as its caller likes."""

import contextlib
from collections import Counter
from collections.abc import Iterator

from rewarm.errors import OVERLOADED, ResourceExhausted

# One token gets a third of each.
MAX_STREAMS, MAX_HEARTBEAT_STREAMS = 6000, 360_000
# A call whose request has yet to arrive is an open stream too.
MAX_UNREAD = 30_000
# A stream counts once more for each such part of its request, which it keeps.
_BYTES_OF_A_STREAM = 256 * 2**10


class StreamLimit:
    """Counts one kind of stream, so that no token and no namespace can crowd out the others."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._open = Counter[tuple[str, ...]]()

    @contextlib.contextmanager
    def holding(self, namespace: str, token_id: str, request_bytes: int = 0) -> Iterator[None]:
        """Count a stream for all callers, again for its namespace, and again for its token."""
        holders = (), (namespace,), (namespace, token_id)
        if sum(self._open[each] for each in holders) >= self._limit:
            message = (
                f"this replica has too many open streams, {self._open[holders[-1]]:,} of them "
                "with this token; close some, or try again with backoff"
            )
            raise ResourceExhausted(OVERLOADED, message)
        weight = 1 + request_bytes // _BYTES_OF_A_STREAM
        self._open.update(dict.fromkeys(holders, weight))
        try:
            yield
        finally:
            for each in holders:
                self._open[each] -= weight
                if not self._open[each]:
                    del self._open[each]
