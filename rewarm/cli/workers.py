"""rewarm worker"""

from __future__ import annotations

from collections.abc import Iterator
from operator import attrgetter

from rewarm._setup_errors import UsageError
from rewarm._values.text import count, enum_word
from rewarm._values.units import format_bytes, format_cpus
from rewarm.cli import output
from rewarm.cli.common import Common, noun
from rewarm.cli.lazy import clients, pb
from rewarm.cli.listing import PAGE_SIZE, ListFlags, Listing, Update
from rewarm.cli.output import Cell

app = noun("worker")


@app.command(name="list")
def list_workers(*, pool: str = "", flags: ListFlags = ListFlags()) -> None:
    """List workers, with their free room.

    A watch shows why a worker is not ready instead, since room changes with every sandbox.

    $ rewarm worker list --pool gpu
    $ rewarm worker list --watch --json

    Args:
        pool: Only this pool's.
    """
    headers, key = ("WORKER", "STATE", "POOL", "CLASS", "RUNTIME"), attrgetter("worker_id")
    if flags.watch:
        listing = Listing("workers", (*headers, "REASON"), _watched_row, key)
        listing.watch(flags, lambda client: _updates(client, pool))
        return
    with flags.connect() as client:
        workers = list(client.iter_workers(pool=pool, page_size=PAGE_SIZE))
        is_paused = client.get_fleet_summary().purge_paused
    listing = Listing("workers", (*headers, "FREE CPUS", "FREE MEMORY", "SANDBOXES"), _row, key)
    listing.print(workers, json=flags.json)
    if is_paused:
        output.warn("Purging is paused, since much of the fleet fell silent at once.")


@app.command
def get(worker_id: str, /, *, common: Common = Common()) -> None:
    """Show one worker, with its runtimes.

    $ rewarm worker get gpu-3
    """
    with common.connect() as client:
        response = client.get_worker(worker_id=worker_id)
    if common.json:
        output.as_json(response)
        return
    worker = response.worker
    shown: list[tuple[str, Cell]] = [
        ("worker", worker.worker_id),
        ("state", _state(worker)),
        ("reason", _reason(worker)),
        ("pool", worker.pool),
        ("bound to class", worker.sandbox_class),
        ("address", worker.address),
        ("machine", worker.machine_id),
        ("instance", worker.instance_id),
        ("registered", output.time(worker.register_time)),
        ("revision", worker.revision),
        ("labels", output.pairs(worker.labels)),
        *zip(("free CPUs", "free memory", "sandboxes"), _room(worker), strict=True),
        ("free GPUs", _gpus(worker)),
        ("default runtime", worker.default_runtime_id),
        *output.runtime_fields(worker.default_runtime),
    ]
    restorable = zip(worker.restorable_runtime_ids, worker.restorable_runtimes, strict=True)
    for runtime_id, runtime in restorable:
        shown += [("restorable runtime", runtime_id), *output.runtime_fields(runtime)]
    output.fields(shown)


@app.command
def delete(worker_id: str, /, *, common: Common = Common()) -> None:
    """Remove a worker and its reservations. One that still runs registers again.

    $ rewarm worker delete gpu-3
    """
    with common.connect() as client:
        response = client.delete_worker(worker_id=worker_id)
    line = f"Deleted worker {worker_id}." if response.deleted else f"No worker {worker_id}."
    output.result(response, line, json=common.json)


@app.command
def drain(
    worker_id: str = "",
    /,
    *,
    pool: str = "",
    reason: str | None = None,
    common: Common = Common(),
) -> None:
    """Place nothing more on a worker or a pool. Running sandboxes stay.

    $ rewarm worker drain gpu-3 --reason "new disk"
    $ rewarm worker drain --pool gpu

    Args:
        pool: Drain this pool instead of one worker.
        reason: Why; shown with each rejection. Default: that of the drain in force.
    """
    _check_one(worker_id, pool)
    with common.connect() as client:
        if reason is None:
            in_force = client.iter_drains(page_size=PAGE_SIZE)
            reasons = {(each.worker_id, each.pool): each.reason for each in in_force}
            reason = reasons.get((worker_id, pool), "")
        response = client.drain_worker(worker_id=worker_id, pool=pool, reason=reason)
    what = f"pool {pool} ({count(response.worker_count, 'worker')})" if pool else worker_id
    output.result(response, f"Drained {what}.", json=common.json)


@app.command
def resume(
    worker_id: str = "",
    /,
    *,
    pool: str = "",
    reason: str = "",
    common: Common = Common(),
) -> None:
    """Lift the drain of a worker or a pool.

    $ rewarm worker resume gpu-3

    Args:
        pool: Resume this pool instead of one worker.
        reason: Why, for the audit log.
    """
    _check_one(worker_id, pool)
    with common.connect() as client:
        response = client.resume_worker(worker_id=worker_id, pool=pool, reason=reason)
    what = f"pool {pool}" if pool else worker_id
    absent = f"No drain of its own on {what}; see `rewarm worker drains`."
    output.result(response, f"Resumed {what}." if response.resumed else absent, json=common.json)


@app.command
def drains(*, flags: ListFlags = ListFlags()) -> None:
    """List the drains in force.

    $ rewarm worker drains
    """
    headers = ("WORKER", "POOL", "SINCE", "REASON")
    Listing("drains", headers, _drain_row, attrgetter("worker_id", "pool")).show(
        flags, lambda client: client.iter_drains(page_size=PAGE_SIZE)
    )


def _check_one(worker_id: str, pool: str) -> None:
    if bool(worker_id) == bool(pool):
        raise UsageError("name either a worker, or a pool with --pool")


def _updates(client: clients.Client, pool: str) -> Iterator[Update[pb.Worker]]:
    """From the server's own watch, since a large fleet is too much to fetch again and again."""

    def is_listed(change: pb.WorkerChange) -> bool:
        return not change.deleted and pool in ("", change.worker.pool)

    stream, first = client.watch_workers(), list[pb.Worker]()
    for message in stream:
        first += (change.worker for change in message.changes if is_listed(change))
        if message.synced:
            break
    yield Update(first)
    for message in stream:
        for change in message.changes:
            yield Update([change.worker], []) if is_listed(change) else Update([], [change.worker])


def _row(worker: pb.Worker) -> tuple[Cell, ...]:
    return *_identity(worker), *_room(worker)


def _watched_row(worker: pb.Worker) -> tuple[Cell, ...]:
    return *_identity(worker), _reason(worker)


def _drain_row(drain: pb.Drain) -> tuple[Cell, ...]:
    return drain.worker_id, drain.pool, output.time(drain.create_time), drain.reason


def _identity(worker: pb.Worker) -> tuple[Cell, ...]:
    runtime = worker.default_runtime.sandbox_class, worker.default_runtime_id
    return worker.worker_id, _state(worker), worker.pool, *runtime


def _reason(worker: pb.Worker) -> str:
    cold_only = worker.cold_only_reason and f"cold starts only: {worker.cold_only_reason}"
    return worker.state_reason or cold_only


def _state(worker: pb.Worker) -> Cell:
    word = enum_word(pb.WorkerState, worker.state)
    return output.Styled(
        word, "good" if word == "ready" else "bad" if word == "lost" else "doubtful"
    )


def _room(worker: pb.Worker) -> tuple[str, str, str]:
    free, total = worker.free, worker.capacity
    return (
        f"{format_cpus(free.cpu_millis)}/{format_cpus(total.cpu_millis)}",
        f"{format_bytes(free.memory_bytes)}/{format_bytes(total.memory_bytes)}",
        f"{worker.sandbox_count}/{total.max_sandboxes}".removesuffix("/0"),
    )


def _gpus(worker: pb.Worker) -> str:
    total = worker.capacity
    own = [f"{worker.free.gpu_count}/{total.gpu_count} {total.gpu_type}"] if total.gpu_count else []
    return ", ".join(own + ["can attach virtual ones"] * total.gpu_virtualized)
