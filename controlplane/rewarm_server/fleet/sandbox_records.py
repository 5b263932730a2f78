"""What the fleet partition holds about the sandboxes of SandboxService."""

from collections.abc import Iterator

from sortedcontainers import SortedDict, SortedList

from rewarm._values.sandboxes import has_ended
from rewarm._values.times import seconds
from rewarm_server.fleet import keys
from rewarm_server.v1.records_pb2 import SandboxRecord

KEPT_ENDED = 100_000


class SandboxRecords:
    def __init__(self) -> None:
        # Encoded, which takes a fifth of the memory.
        self._encoded: SortedDict[str, bytes] = SortedDict()
        self._ended: SortedList[tuple[float, str]] = SortedList()

    def get(self, sandbox_id: str) -> SandboxRecord | None:
        """The reader's own copy."""
        encoded = self._encoded.get(sandbox_id)
        return SandboxRecord.FromString(encoded) if encoded else None

    def ids_after(self, after: str) -> Iterator[str]:
        return self._encoded.irange(after, inclusive=(False, True))

    def set(self, sandbox_id: str, value: bytes | None) -> None:
        if old := self.get(sandbox_id):
            self._ended.discard((seconds(old.sandbox.end_time), sandbox_id))
            del self._encoded[sandbox_id]
        if value:
            sandbox = SandboxRecord.FromString(value).sandbox
            self._encoded[sandbox_id] = value
            if has_ended(sandbox):
                self._ended.add((seconds(sandbox.end_time), sandbox_id))

    def excess(self) -> list[str]:
        """The keys of the ended ones that there is no room for."""
        return [keys.SANDBOXES + sandbox_id for _, sandbox_id in self._ended[:-KEPT_ENDED]]
