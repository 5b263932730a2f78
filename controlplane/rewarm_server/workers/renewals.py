"""Batches the heartbeats that only renew a lease into one transaction."""

from rewarm_server.fleet.model import Worker
from rewarm_server.fleet.state import Fleet
from rewarm_server.store.batching import Batcher
from rewarm_server.store.edit import Edit
from rewarm_server.store.mirror import Mirror
from rewarm_server.workers import registration

# 20 ms is negligible against a lease, and caps renewals at 50 writes a second.
_GATHER_SECONDS = 0.02


class RenewalBatcher:
    def __init__(self, mirror: Mirror[Fleet]) -> None:
        self._mirror = mirror
        self.submit = Batcher(self._renew, limit=1000, delay=_GATHER_SECONDS).submit
        """Renew a lease. Return False if the worker has changed or the batch met a conflict."""

    async def _renew(self, batch: list[tuple[Worker, float]]) -> list[bool]:
        edit, workers = Edit(), self._mirror.view.workers
        unchanged = [workers.get(worker.id) is worker for worker, _ in batch]
        for (worker, lease), is_unchanged in zip(batch, unchanged, strict=True):
            if is_unchanged:
                registration.renew(edit, worker, lease)
        return unchanged if await self._mirror.submit(edit) else [False] * len(batch)
