"""The objects that a suspend or a move keeps beside its snapshot's files.

claims/LAUNCH            the launch may run the sandbox from this snapshot; names its worker
claims/LAUNCH.released   the launch has ended without running it
suspended/TIME           a Suspension; the one with the latest update time counts

A launch stores its claim, and then lists the others. So of two launches at least one sees the
other, and at most one runs, whatever the control plane has lost or believes. The launch that runs
deletes the snapshot, whose deletion marker then refuses every later claim.
"""

import time

from rewarm import v1 as pb
from rewarm._host.locations import Location
from rewarm._values.text import quote
from rewarm._values.times import seconds
from rewarm.errors import FailedPrecondition
from rewarm_worker.snapshots import manifests, markers
from rewarm_worker.snapshots.manager import SnapshotManager
from rewarm_worker.system import records
from rewarm_worker.v1 import Suspension

_RELEASED = ".released"
# Workers' clocks may differ by this much.
_SKEW_SECONDS = 86_400


class HandoverSnapshot:
    def __init__(self, snapshots: SnapshotManager, location: Location) -> None:
        self._snapshots = snapshots
        self._store = snapshots.store_of(location)
        self._location = location
        self._claims = f"{location.prefix}/claims"
        self._suspensions = f"{location.prefix}/suspended"

    async def check_unclaimed(self, launch_id: str) -> None:
        """Raise if another launch has claimed the snapshot, or has used it."""
        names = {name async for name, _ in self._store.list(self._claims)}
        claimants = {name for name in names if not name.endswith(_RELEASED)} - {launch_id}
        # Check the marker last, since a deletion writes it before it removes the claims.
        await self._check_not_spent()
        for other in claimants:
            if other + _RELEASED not in names:
                worker_id = await self._store.read(f"{self._claims}/{other}") or b""
                raise FailedPrecondition(
                    "SNAPSHOT_CLAIMED",
                    f"its launch on worker {quote(worker_id.decode(errors='replace'))} may be "
                    "running it; wait for that worker, or resume with force if its host is dead",
                )

    async def claim(self, launch_id: str, worker_id: str, taken_at: float, *, force: bool) -> None:
        """Store a claim, and raise unless this launch may run. Even a refused claim is kept."""
        await self._store.put(f"{self._claims}/{launch_id}", worker_id.encode())
        await (self._check_not_spent() if force else self.check_unclaimed(launch_id))
        marker_may_be_gone = time.time() - taken_at > markers.RETENTION_SECONDS - _SKEW_SECONDS
        if marker_may_be_gone and not await self._snapshots.exists(self._location):
            await self._snapshots.discard(self._location)
            raise _spent_error()

    async def release(self, launch_id: str) -> None:
        await self._store.put(f"{self._claims}/{launch_id}{_RELEASED}")
        await self._is_spent()

    async def save_suspension(self, sandbox: pb.Sandbox) -> None:
        """Store the record from which a reindex brings the sandbox back."""
        revision = f"{round(seconds(sandbox.update_time) * 1e6):020d}"
        encoded = records.dumps(Suspension(sandbox=sandbox)).encode()
        await self._store.put_revision(self._suspensions, revision, encoded)
        await self._is_spent()

    async def load_suspension(self) -> pb.Sandbox | None:
        while names := [name async for name, _ in self._store.list(self._suspensions)]:
            # A later update can replace the object between the listing and the read.
            if (encoded := await self._store.read(f"{self._suspensions}/{max(names)}")) is not None:
                try:
                    return records.loads(Suspension, encoded).sandbox
                except records.Unreadable as error:
                    fault = f"its sandbox's record {error}"
                    raise manifests.damaged(self._location, fault) from None
        return None

    async def _check_not_spent(self) -> None:
        if await self._is_spent():
            raise _spent_error()

    async def _is_spent(self) -> bool:
        """Return whether the snapshot is deleted. If so, remove what has been written since."""
        if is_deleted := await self._store.has(markers.deleted_key(self._location)):
            await self._store.delete_all(self._claims)
            await self._store.delete_all(self._suspensions)
        return is_deleted


def _spent_error() -> FailedPrecondition:
    message = "the sandbox has been stopped, or has continued in another launch"
    return FailedPrecondition("SNAPSHOT_SPENT", message)
