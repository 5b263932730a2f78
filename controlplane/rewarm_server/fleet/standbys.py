"""Counts each worker's ready standbys: its last answer, minus those claimed since."""

from rewarm_server.v1.records_pb2 import StandbyRecord


class StandbyIndex:
    def __init__(self) -> None:
        self.records: dict[str, StandbyRecord] = {}
        """The records by worker id. Copy one before changing it."""
        self._by_snapshot: dict[str, dict[str, int]] = {}

    def ready_counts(self, snapshot_id: str) -> dict[str, int]:
        """Map each worker that keeps standbys of this variant to the number that are ready."""
        return self._by_snapshot.get(snapshot_id, {})

    def set(self, worker_id: str, value: bytes | None) -> None:
        for snapshot_id in self.records.pop(worker_id, StandbyRecord()).ready_counts:
            del self._by_snapshot[snapshot_id][worker_id]
            if not self._by_snapshot[snapshot_id]:
                del self._by_snapshot[snapshot_id]
        if value:
            record = self.records[worker_id] = StandbyRecord.FromString(value)
            for snapshot_id, count in record.ready_counts.items():
                self._by_snapshot.setdefault(snapshot_id, {})[worker_id] = count
