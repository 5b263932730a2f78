"""The records of a namespace's fleet partition. Ids hold no "/", so keys cannot collide.

workers/ID        WorkerRecord       lease: until it is LOST, and then until it is purged
reports/ID        ReportRecord       a worker's sandboxes
access/ID         HostAccess         read when the worker is called, and never held in memory
turns/ID          empty              rewritten by each reservation on that worker, so that two
                                     that rely on the same free capacity cannot both commit
turns/zone/HASH   empty              the same, for each reservation of virtual GPUs in that zone
departed/HASH     WorkerRecord       lease; only the runtimes of a worker that has deregistered,
                                     to detect what has changed when it registers again
repeats/ID        no record          lease; dates the last registration that wrote nothing
heartbeats/ID     no record          lease; dates the last heartbeat
marks/KIND/N      empty              rewritten on each addition to a set, so that an edit can
                                     depend on the whole set by reading one record
failures/ID       FailureRecord      lease: until the worker's failures are forgotten
reservations/ID   ReservationRecord  lease: until its worker reports the sandbox
sandboxes/ID      SandboxRecord      lease: a day from its last change, renewed while it runs,
                                     and none while it is suspended
stops/WORKER/LAUNCH
                  StopRecord         lease: until the server stops waiting for its worker
discards/SNAPSHOT Sandbox            lease; a stopped sandbox whose snapshot has yet to be deleted
templates/ID      TemplateRecord     lease only after its deletion
unused/SNAPSHOT   a time             when to clean up after a template's variant or its build
prefetches/ID     PrefetchRecord     the variants that a worker has fetched
standbys/ID       StandbyRecord      the standbys that a worker keeps
indexed/HASH      a time             lease; when a snapshot store was last reindexed
gap               a time             when the store last may have lost writes
drains/worker/ID  Drain
drains/pool/NAME  Drain
pools/NAME        Pool
machines/ID       MachineRecord      lease: the same as a worker's
machine-drains/ID MachineDrain
enrollments/sandbox/ID, enrollments/machine/ID
                  EnrollmentRecord   the current enrollment of that sandbox or machine
revocations/HASH  EnrollmentRecord   kept until Thunder has revoked the enrollment
zones/NAME        a Thunder zone id  stored so that racing replicas agree on one
meters/HASH       MeterRecord        a client's usage, until it is in the usage history
inventory         InventoryRecord    the zones' nodes and clients, as Thunder last listed them
blocks            BlocksRecord       runtime blocks and retirements
events/TIME-HASH  Event
leader            a replica's name   lease: until another replica may take over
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
DISCARDS = "discards/"
TEMPLATES = "templates/"
UNUSED = "unused/"
PREFETCHES = "prefetches/"
STANDBYS = "standbys/"
INDEXED = "indexed/"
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
MACHINE_DRAINS = "machine-drains/"
ENROLLMENTS = "enrollments/"
REVOCATIONS = "revocations/"
ZONES = "zones/"
EVENTS = "events/"
INVENTORY = "inventory"
METERS = "meters/"
BLOCKS = "blocks"
GAP = "gap"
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
    """Return a revocation's key. The id is hashed because Thunder's ids can hold any character."""
    return REVOCATIONS + _digest(token_id)


def zone_turn(zone_id: str) -> str:
    return f"{TURNS}zone/{_digest(zone_id)}"


def is_zone_turn(key: str) -> bool:
    return key.startswith(f"{TURNS}zone/")


def meter(client_name: str) -> str:
    return METERS + _digest(client_name)


def departed(worker_id: str) -> str:
    return DEPARTED + _digest(worker_id)


def indexed(store_url: str, store_id: str) -> str:
    return INDEXED + _digest(f"{store_id}/{store_url}")


def mark(kind: Literal["sandbox", "pool", "machine-drain"], name: str) -> str:
    """Return the key of a name's mark. Names share 1,024 marks, so none is ever cleaned up."""
    return f"{MARKS}{kind}/{zlib.crc32(name.encode()) % 1024}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def split(key: str) -> tuple[str, str]:
    """Split a key into its table (one of the constants above) and the rest."""
    table, slash, name = key.partition("/")
    return table + slash, name
