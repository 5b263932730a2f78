"""The parts of a worker that its sandboxes share."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from rewarm import AsyncClient
from rewarm import v1 as pb
from rewarm_worker.accounts.claims import Room
from rewarm_worker.accounts.ledger import Ledger
from rewarm_worker.disk import Disk
from rewarm_worker.drivers.base import Driver
from rewarm_worker.gpus.base import Gpus
from rewarm_worker.gpus.physical import Physical
from rewarm_worker.gpus.thunder import Thunder
from rewarm_worker.network import Network
from rewarm_worker.probe.runtimes import Offer
from rewarm_worker.sandboxes.paths import AllowedPaths
from rewarm_worker.snapshots.library import Library
from rewarm_worker.snapshots.uploads import Uploads


@dataclass(frozen=True, kw_only=True)
class Works:
    worker_id: str
    server: str
    client: AsyncClient
    folder: Path
    """Holds a folder for each sandbox."""
    room: Room
    max_sandboxes: int
    ledger: Ledger
    disk: Disk
    offers: Sequence[Offer]
    driver: Driver
    cannot_restore: str
    paths: AllowedPaths
    network: Network
    library: Library
    uploads: Uploads
    thunder: Thunder
    changed: Callable[[], None]
    """Has the sandboxes reported anew."""
    reported: Callable[[], Awaitable[None]]
    """Waits, though not for long, until the control plane has heard of every change."""

    def gpus(self, resources: pb.Resources) -> Gpus:
        return self.thunder if resources.gpu_virtualized else Physical()
