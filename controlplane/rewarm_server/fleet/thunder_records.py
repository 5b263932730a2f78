"""What the fleet partition holds about Thunder."""

from sortedcontainers import SortedDict

from rewarm_server.fleet import keys
from rewarm_server.fleet.bitmaps import toggle
from rewarm_server.v1.records_pb2 import EnrollmentRecord


class ThunderRecords:
    def __init__(self) -> None:
        self.records: SortedDict[str, EnrollmentRecord] = SortedDict()
        """Enrollments and revocations, by key. Readers copy one before they change it."""
        self.revoking: set[str] = set()
        self.claims: dict[str, tuple[str, ...]] = {}
        """For each client or host, the keys of the records that name it."""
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
                toggle(self.claims, record.enrollment.member_id, key)
