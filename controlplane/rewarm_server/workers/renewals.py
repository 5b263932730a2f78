"""Heartbeats that change nothing wait a moment for each other, and share one transaction."""

from rewarm_server.fleet.model import Worker
from rewarm_server.fleet.state import Fleet
from rewarm_server.store.batching import Batcher
from rewarm_server.store.edit import Edit
from rewarm_server.store.mirror import Mirror
from rewarm_server.workers import registration

# Nothing beside a lease, and fifty round trips a second at most, whatever the fleet's size.
_GATHER_SECONDS = 0.02


class RenewalBatcher:
    def __init__(self, mirror: Mirror[Fleet]) -> None:
        self._mirror = mirror
        self.submit = Batcher(self._renew, limit=1000, gather=_GATHER_SECONDS).submit
        """Takes a worker and its lease. False if its record, or a neighbour's, has changed."""

    async def _renew(self, wanted: list[tuple[Worker, float]]) -> list[bool]:
        edit, workers = Edit(), self._mirror.view.workers
        unchanged = [workers.get(worker.id) is worker for worker, _ in wanted]
        for (worker, lease), is_unchanged in zip(wanted, unchanged, strict=True):
            if is_unchanged:
                registration.renew(edit, worker, lease)
        return unchanged if await self._mirror.submit(edit) else [False] * len(wanted)
