"""The fleet partition's records of sandboxes, stops and Thunder, each with its indexes."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from heapq import merge

from sortedcontainers import SortedDict, SortedList

from rewarm import v1 as pb
from rewarm._values.sandboxes import has_ended
from rewarm._values.times import seconds
from rewarm_server.fleet import keys
from rewarm_server.fleet.bitmaps import toggle_member
from rewarm_server.v1.records_pb2 import EnrollmentRecord, SandboxRecord, StopRecord

MAX_ENDED = 100_000


class SandboxRecords:
    """The sandboxes that SandboxService manages."""

    def __init__(self) -> None:
        # Records stay encoded, which takes a fifth of the memory.
        self._encoded: SortedDict[str, bytes] = SortedDict()
        self._ended: SortedList[tuple[float, str]] = SortedList()
        # Each entry is a term and a sandbox's id. One list is far smaller than a set for each term.
        self._by_metadata: SortedList[tuple[int, str]] = SortedList()

    def get(self, sandbox_id: str) -> SandboxRecord | None:
        """Return a copy of the record, which the caller may change."""
        encoded = self._encoded.get(sandbox_id)
        return SandboxRecord.FromString(encoded) if encoded else None

    def ids_after(
        self, after: str, metadata: Mapping[str, str] | None = None, include_ended: bool = True
    ) -> Iterator[str]:
        """Yield ids in order: those of every sandbox that matches, and possibly of others."""
        if not metadata:
            return self._encoded.irange(after, inclusive=(False, True))
        groups = (False, True) if include_ended else (False,)
        rarest = (min(_terms(metadata, ended), key=self._count) for ended in groups)
        return merge(*(self._ids_with(term, after) for term in rarest))

    def _count(self, term: int) -> int:
        index = self._by_metadata
        return index.bisect_left((term + 1, "")) - index.bisect_left((term, ""))

    def _ids_with(self, term: int, after: str) -> Iterator[str]:
        entries = self._by_metadata.irange((term, after), (term + 1, ""), inclusive=(False, False))
        return (sandbox_id for _, sandbox_id in entries)

    def set(self, sandbox_id: str, value: bytes | None) -> None:
        if old := self.get(sandbox_id):
            self._ended.discard((seconds(old.sandbox.end_time), sandbox_id))
            del self._encoded[sandbox_id]
            for term in _terms(old.sandbox.metadata, has_ended(old.sandbox)):
                self._by_metadata.remove((term, sandbox_id))
        if value:
            sandbox = SandboxRecord.FromString(value).sandbox
            self._encoded[sandbox_id] = value
            for term in _terms(sandbox.metadata, has_ended(sandbox)):
                self._by_metadata.add((term, sandbox_id))
            if has_ended(sandbox):
                self._ended.add((seconds(sandbox.end_time), sandbox_id))

    def excess_keys(self) -> list[str]:
        """Return the keys of the oldest ended sandboxes, which exceed MAX_ENDED."""
        return [keys.SANDBOXES + sandbox_id for _, sandbox_id in self._ended[:-MAX_ENDED]]


def _terms(metadata: Mapping[str, str], ended: bool) -> set[int]:
    """Hash each pair for the index. Ended sandboxes, which most queries skip, hash differently."""
    return {hash((key, value, ended)) for key, value in metadata.items()}


class StopRecords:
    """The launches that must stop, kept until their workers confirm it."""

    def __init__(self) -> None:
        self.by_worker = defaultdict[str, set[str]](set)
        """The keys of each worker's stops. A worker without stops has no entry."""
        self._encoded: dict[str, bytes] = {}
        self._by_sandbox: dict[str, tuple[str, ...]] = {}

    def get(self, key: str) -> StopRecord | None:
        """Return a copy of the record, which the caller may change."""
        encoded = self._encoded.get(key)
        return StopRecord.FromString(encoded) if encoded else None

    def of_launch(self, launch: pb.Sandbox) -> StopRecord | None:
        return self.get(keys.stop(launch.worker_id, launch.launch_id))

    def of_sandbox(self, sandbox_id: str) -> Iterable[StopRecord]:
        return filter(None, map(self.get, self._by_sandbox.get(sandbox_id, ())))

    def set(self, key: str, value: bytes | None) -> None:
        if old := self.get(key):
            del self._encoded[key]
            toggle_member(self._by_sandbox, old.sandbox.sandbox_id, key)
            self.by_worker[old.sandbox.worker_id].remove(key)
            if not self.by_worker[old.sandbox.worker_id]:
                del self.by_worker[old.sandbox.worker_id]
        if value:
            launch = StopRecord.FromString(value).sandbox
            self._encoded[key] = value
            toggle_member(self._by_sandbox, launch.sandbox_id, key)
            self.by_worker[launch.worker_id].add(key)


class ThunderRecords:
    def __init__(self) -> None:
        self.records: SortedDict[str, EnrollmentRecord] = SortedDict()
        """Enrollments and revocations, by key. Copy a record before changing it."""
        self.revoking: set[str] = set()
        self.keys_by_member: dict[str, tuple[str, ...]] = {}
        """For each Thunder client or host, the keys of the records that name it."""
        self.zone_ids: dict[str, str] = {}

    def apply(self, key: str, value: bytes | None) -> None:
        table, name = keys.split(key)
        if table == keys.ZONES:
            self.zone_ids[name] = (value or b"").decode()
            return
        old, new = self.records.pop(key, None), None
        self.revoking.discard(key)
        if value:
            new = self.records[key] = EnrollmentRecord.FromString(value)
            if table == keys.REVOCATIONS:
                self.revoking.add(key)
        for record in (old, new):
            if record and record.enrollment.member_id:
                toggle_member(self.keys_by_member, record.enrollment.member_id, key)
