"""The records of a namespace's fleet partition. Ids hold no "/", so keys cannot collide.

workers/ID        WorkerRecord       lease: until it is LOST, and then until it is purged
reports/ID        ReportRecord       a worker's sandboxes
access/ID         HostAccess         read when the worker is called, and never held in memory
turns/ID          empty              rewritten by each reservation on that worker, so that two
                                     that count on the same room cannot both commit
departed/HASH     WorkerRecord       lease; only the runtimes of a worker that has deregistered,
                                     to tell what has changed when it is back from its restart
repeats/ID        no record          lease; tells when a registration came that wrote nothing
heartbeats/ID     no record          lease; tells when the last heartbeat came
marks/KIND/N      empty              rewritten by whoever adds to a set too large to expect whole
failures/ID       FailureRecord      lease: until the worker is forgiven
reservations/ID   ReservationRecord  lease: until its worker reports the sandbox
sandboxes/ID      SandboxRecord      lease: a day from its last change, and again while it lives
stops/WORKER/LAUNCH
                  StopRecord         lease: until its worker is given up
drains/worker/ID  Drain
drains/pool/NAME  Drain
pools/NAME        Pool
machines/ID       MachineRecord      lease: as a worker's
enrollments/sandbox/ID, enrollments/machine/ID
                  EnrollmentRecord   an owner's current one
revocations/HASH  EnrollmentRecord   until Thunder has forgotten it
zones/NAME        a zone's id at Thunder, which racing replicas agree on here
blocks            BlocksRecord
events/TIME-HASH  Event
leader            a replica's name   lease: until another may take over
"""

import hashlib
import zlib
from typing import Literal

from rewarm_server.store.base import Partition

WORKERS = "workers/"
REPORTS = "reports/"
ACCESS = "access/"
SANDBOXES = "sandboxes/"
STOPS = "stops/"
TURNS = "turns/"
DEPARTED = "departed/"
REPEATS = "repeats/"
HEARTBEATS = "heartbeats/"
MARKS = "marks/"
FAILURES = "failures/"
RESERVATIONS = "reservations/"
DRAINS = "drains/"
POOLS = "pools/"
MACHINES = "machines/"
ENROLLMENTS = "enrollments/"
REVOCATIONS = "revocations/"
ZONES = "zones/"
EVENTS = "events/"
BLOCKS = "blocks"
LEADER = "leader"


def partition(namespace: str) -> Partition:
    return Partition(f"{namespace}/fleet")


def drain(*, worker_id: str = "", pool: str = "") -> str:
    return f"{DRAINS}worker/{worker_id}" if worker_id else f"{DRAINS}pool/{pool}"


def stop(worker_id: str, launch_id: str) -> str:
    return f"{STOPS}{worker_id}/{launch_id}"


def enrollment(*, sandbox_id: str = "", machine_id: str = "") -> str:
    owner = f"sandbox/{sandbox_id}" if sandbox_id else f"machine/{machine_id}"
    return ENROLLMENTS + owner


def revocation(token_id: str) -> str:
    """Thunder's ids are opaque, and can hold anything."""
    return REVOCATIONS + _digest(token_id)


def departed(worker_id: str) -> str:
    return DEPARTED + _digest(worker_id)


def mark(kind: Literal["sandbox", "pool"], name: str) -> str:
    """Names share a fixed number of marks, so that none needs clearing away."""
    return f"{MARKS}{kind}/{zlib.crc32(name.encode()) % 1024}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def split(key: str) -> tuple[str, str]:
    """A key's table, as named above, and the rest."""
    table, slash, name = key.partition("/")
    return table + slash, name
