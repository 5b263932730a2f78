"""The records of a namespace's fleet partition. Ids hold no "/", so keys cannot collide.

workers/ID        WorkerRecord       lease: until it is LOST, and then until it is purged
reports/ID        ReportRecord       a worker's sandboxes
turns/ID          empty              rewritten by each reservation on that worker, so that two
                                     that count on the same room cannot both commit
failures/ID       FailureRecord      lease: until the worker is forgiven
reservations/ID   ReservationRecord  lease: until its worker reports the sandbox
drains/worker/ID  Drain
drains/pool/NAME  Drain
pools/NAME        Pool
blocks            ListRuntimeBlocksResponse
events/TIME-HASH  Event
leader            a replica's name   lease: until another may take over
"""

WORKERS = "workers/"
REPORTS = "reports/"
TURNS = "turns/"
FAILURES = "failures/"
RESERVATIONS = "reservations/"
DRAINS = "drains/"
POOLS = "pools/"
EVENTS = "events/"
BLOCKS = "blocks"
LEADER = "leader"


def drain(*, worker_id: str = "", pool: str = "") -> str:
    return f"{DRAINS}worker/{worker_id}" if worker_id else f"{DRAINS}pool/{pool}"


def split(key: str) -> tuple[str, str]:
    """A key's table, as named above, and the rest."""
    table, slash, name = key.partition("/")
    return table + slash, name
