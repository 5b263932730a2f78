"""rewarm worker"""

from typing import Annotated

from cyclopts import App

from rewarm import v1 as pb
from rewarm.cli import output
from rewarm.cli.common import Common
from rewarm.cli.output import Cell
from rewarm.flags import EXPLICIT
from rewarm.text import count, enum_word
from rewarm.units import format_bytes, format_cpus

app = App("worker", help="List, inspect, drain and delete workers.")


@app.command(name="list")
def list_workers(*, pool: str = "", common: Common = Common()) -> None:
    """List workers, with their free room.

    Args:
        pool: Only this pool's.
    """
    with common.connect() as client:
        workers = list(client.iter_workers(pool=pool, page_size=1000))
    if common.json:
        output.as_json(pb.ListWorkersResponse(workers=workers))
        return
    headers = (
        "WORKER",
        "STATE",
        "POOL",
        "CLASS",
        "RUNTIME",
        "FREE CPUS",
        "FREE MEMORY",
        "SANDBOXES",
    )
    rows = (
        (
            each.worker_id,
            _state(each),
            each.pool,
            each.default_runtime.sandbox_class,
            each.default_runtime_id,
            *_room(each),
        )
        for each in workers
    )
    output.table(headers, rows, "No workers.")
    if paused := [each for each in workers if "purging is paused" in each.state_reason]:
        output.warn(f"Purging is paused: {count(len(paused), 'worker')} fell silent at once.")


@app.command
def get(worker_id: str, /, *, common: Common = Common()) -> None:
    """Show one worker, with its runtimes."""
    with common.connect() as client:
        response = client.get_worker(worker_id=worker_id)
    if common.json:
        output.as_json(response)
        return
    worker = response.worker
    shown: list[tuple[str, Cell]] = [
        ("worker", worker.worker_id),
        ("state", _state(worker)),
        ("reason", worker.state_reason),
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
def watch(*, common: Common = Common()) -> None:
    """Print the fleet, and then each change."""
    with common.connect() as client:
        for message in client.watch_workers():
            for change in message.changes:
                worker = change.worker
                if common.json:
                    output.as_json(change, one_line=True)
                else:
                    state = "deleted" if change.deleted else _state(worker)
                    output.say(f"{worker.worker_id}  {state}  {worker.state_reason}".rstrip())


@app.command
def delete(worker_id: str, /, *, common: Common = Common()) -> None:
    """Remove a worker and its reservations. One that still runs registers again."""
    with common.connect() as client:
        response = client.delete_worker(worker_id=worker_id)
    line = f"Deleted worker {worker_id}." if response.deleted else f"No worker {worker_id}."
    output.result(response, line, json=common.json)


@app.command
def drain(
    worker_id: str = "",
    /,
    *,
    pool: Annotated[str, EXPLICIT] = "",
    reason: str = "",
    common: Common = Common(),
) -> None:
    """Place nothing more on a worker or a pool. Running sandboxes stay.

    Args:
        pool: Drain this pool instead of one worker.
        reason: Why; shown with each rejection.
    """
    with common.connect() as client:
        response = client.drain_worker(worker_id=worker_id, pool=pool, reason=reason)
    what = f"pool {pool} ({count(response.worker_count, 'worker')})" if pool else worker_id
    output.result(response, f"Drained {what}.", json=common.json)


@app.command
def resume(
    worker_id: str = "",
    /,
    *,
    pool: Annotated[str, EXPLICIT] = "",
    reason: str = "",
    common: Common = Common(),
) -> None:
    """Lift the drain of a worker or a pool.

    Args:
        pool: Resume this pool instead of one worker.
        reason: Why, for the audit log.
    """
    with common.connect() as client:
        response = client.resume_worker(worker_id=worker_id, pool=pool, reason=reason)
    what = f"pool {pool}" if pool else worker_id
    absent = f"No drain of its own on {what}; see `rewarm worker drains`."
    output.result(response, f"Resumed {what}." if response.resumed else absent, json=common.json)


@app.command
def drains(*, common: Common = Common()) -> None:
    """List the drains in force."""
    with common.connect() as client:
        found = list(client.iter_drains(page_size=1000))
    if common.json:
        output.as_json(pb.ListDrainsResponse(drains=found))
        return
    rows = (
        (each.worker_id, each.pool, output.time(each.create_time), each.reason) for each in found
    )
    output.table(("WORKER", "POOL", "SINCE", "REASON"), rows, "No drains.")


def _state(worker: pb.Worker) -> Cell:
    word = enum_word(pb.WorkerState.Name(worker.state), "WORKER_STATE_")
    return output.styled(word, {"ready": "green", "lost": "red"}.get(word, "yellow"))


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
