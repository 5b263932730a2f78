"""The launches that are to end, until their workers have confirmed it."""

from collections import defaultdict
from collections.abc import Iterable

from rewarm import v1 as pb
from rewarm_server.fleet import keys
from rewarm_server.fleet.bitmaps import toggle
from rewarm_server.v1.records_pb2 import StopRecord


class StopRecords:
    def __init__(self) -> None:
        self.by_worker = defaultdict[str, set[str]](set)
        """Their keys. A worker goes with its last stop."""
        self._encoded: dict[str, bytes] = {}
        self._by_sandbox: dict[str, tuple[str, ...]] = {}

    def get(self, key: str) -> StopRecord | None:
        """Give the reader's own copy."""
        encoded = self._encoded.get(key)
        return StopRecord.FromString(encoded) if encoded else None

    def of_launch(self, launch: pb.Sandbox) -> StopRecord | None:
        return self.get(keys.stop(launch.worker_id, launch.launch_id))

    def of_sandbox(self, sandbox_id: str) -> Iterable[StopRecord]:
        return filter(None, map(self.get, self._by_sandbox.get(sandbox_id, ())))

    def set(self, key: str, value: bytes | None) -> None:
        if old := self.get(key):
            del self._encoded[key]
            toggle(self._by_sandbox, old.sandbox.sandbox_id, key)
            self.by_worker[old.sandbox.worker_id].remove(key)
            if not self.by_worker[old.sandbox.worker_id]:
                del self.by_worker[old.sandbox.worker_id]
        if value:
            launch = StopRecord.FromString(value).sandbox
            self._encoded[key] = value
            toggle(self._by_sandbox, launch.sandbox_id, key)
            self.by_worker[launch.worker_id].add(key)
