"""The fleet partition's records of Thunder: enrollments, revocations, zones and the inventory."""

import hashlib
from collections import Counter

from sortedcontainers import SortedDict

from rewarm import v1 as pb
from rewarm_server.fleet import keys
from rewarm_server.fleet.bitmaps import toggle_member
from rewarm_server.v1.records_pb2 import EnrollmentRecord, InventoryRecord, ZoneInventory


class ThunderRecords:
    def __init__(self) -> None:
        self.records: SortedDict[str, EnrollmentRecord] = SortedDict()
        """Enrollments and revocations, by key. Copy a record before changing it."""
        self.revoking: set[str] = set()
        self.revoking_gpus = Counter[tuple[str, str]]()
        """The GPUs of ended clients that may still be live, by zone id and type."""
        self.impaired: set[str] = set()
        """The keys of the enrollments that have a problem."""
        self.keys_by_member: dict[str, tuple[str, ...]] = {}
        """For each Thunder client or host, the keys of the records that name it."""
        self.zone_ids: dict[str, str] = {}
        self.node_keys: dict[str, tuple[str, ...]] = {}
        """For each zone id, the keys of its nodes' enrollments."""
        self.machine_drains: dict[str, pb.MachineDrain] = {}
        self.inventory: InventoryRecord | None = None
        self.zones: dict[str, ZoneInventory] = {}
        """The inventory's zones, by id."""
        self._nodes_digest = 0

    @property
    def nodes_digest(self) -> str:
        """A digest that changes when a node's enrollment is created, confirmed or revoked."""
        return f"{self._nodes_digest:x}"

    def client_of(self, sandbox_id: str, worker_id: str) -> EnrollmentRecord | None:
        """Return a sandbox's enrollment, unless it belongs to the same id on another worker."""
        record = self.records.get(keys.enrollment(sandbox_id=sandbox_id))
        return record if record and record.enrollment.worker_id == worker_id else None

    def find_revocations(self, sandbox_id: str) -> set[str]:
        """Return the keys of the pending revocations of a sandbox's clients, on any worker."""
        return {it for it in self.revoking if self.records[it].enrollment.sandbox_id == sandbox_id}

    def may_be_live(self, key: str) -> bool:
        """Return whether a revocation is pending for a client or a node that may still be live."""
        return key in self.revoking and not self.records[key].has_no_member

    def apply(self, key: str, value: bytes | None) -> None:
        table, name = keys.split(key)
        match table:
            case keys.ZONES:
                self.zone_ids[name] = (value or b"").decode()
            case keys.INVENTORY:
                self.inventory = None if value is None else InventoryRecord.FromString(value)
                zones = self.inventory.zones if self.inventory else ()
                self.zones = {entry.zone.zone_id: entry for entry in zones}
            case keys.MACHINE_DRAINS:
                self.machine_drains.pop(name, None)
                if value:
                    self.machine_drains[name] = pb.MachineDrain.FromString(value)
            case _:
                if old := self.records.pop(key, None):
                    self._index(key, old, -1)
                if value:
                    self.records[key] = EnrollmentRecord.FromString(value)
                    self._index(key, self.records[key], 1)

    def _index(self, key: str, record: EnrollmentRecord, sign: int) -> None:
        """Add a record to the indexes, or remove it if `sign` is negative."""
        enrollment = record.enrollment
        if enrollment.member_id:
            toggle_member(self.keys_by_member, enrollment.member_id, key)
        if enrollment.machine_id:
            version = f"{enrollment.state}/{enrollment.enrollment_token_id}".encode()
            self._nodes_digest ^= int.from_bytes(hashlib.sha256(version).digest()[:8])
        if key.startswith(keys.REVOCATIONS):
            self.revoking ^= {key}
            if enrollment.gpu_count and not record.has_no_member:
                gpus = enrollment.zone_id, enrollment.gpu_type
                self.revoking_gpus[gpus] += sign * enrollment.gpu_count
        elif enrollment.machine_id:
            toggle_member(self.node_keys, enrollment.zone_id, key)
        elif enrollment.problem:
            self.impaired ^= {key}
