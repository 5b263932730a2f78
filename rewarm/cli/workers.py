"""rewarm worker"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from functools import cache, lru_cache
from operator import attrgetter
from typing import Annotated

from cyclopts import Parameter

from rewarm._app.program import Exit
from rewarm._setup_errors import UsageError
from rewarm._values.text import count, format_enum
from rewarm._values.units import format_bytes, format_cpus
from rewarm.cli import evacuation, following, output
from rewarm.cli.common import Common, noun
from rewarm.cli.lazy import clients, pb
from rewarm.cli.listing import PAGE_SIZE, ListFlags, Listing, Update, follow_stream
from rewarm.cli.output import Cell

app = noun("worker")
_STATE_STYLES: dict[str, output.Style] = {"ready": "good", "lost": "bad"}


@app.command(name="list")
def list_workers(*, pool: str = "", flags: ListFlags = ListFlags()) -> None:
    """List workers, with their free capacity.

    With --watch, the table shows why a worker is not ready, in place of its capacity.

    $ rewarm worker list --pool gpu
    $ rewarm worker list --watch --json

    Args:
        pool: List only this pool's workers.
    """
    headers, key = ("WORKER", "STATE", "POOL", "CLASS", "RUNTIME"), attrgetter("worker_id")
    if flags.watch:
        listing = Listing("workers", (*headers, "REASON"), _watched_row, key)
        listing.watch(flags, lambda client: _stream_updates(client, pool))
        return
    client = flags.connect()
    workers = client.iter_workers(pool=pool, page_size=PAGE_SIZE)
    is_paused = client.get_fleet_summary().purge_paused
    listing = Listing("workers", (*headers, "FREE CPUS", "FREE MEMORY", "SANDBOXES"), _row, key)
    listing.print(workers, json=flags.json)
    if is_paused:
        output.warn("Purging is paused, since many workers stopped sending heartbeats at once.")


@app.command
def get(worker_id: str, /, *, common: Common = Common()) -> None:
    """Show one worker, with its runtimes.

    $ rewarm worker get gpu-3

    Args:
        worker_id: The worker's id.
    """
    response = common.connect().get_worker(worker_id=worker_id)
    worker = response.worker
    values: list[tuple[str, Cell]] = [
        ("worker", worker.worker_id),
        ("state", _state(worker.state)),
        ("reason", _reason(worker)),
        ("pool", worker.pool),
        ("bound to class", worker.sandbox_class),
        ("address", worker.address),
        ("machine", worker.machine_id),
        ("instance", worker.instance_id),
        ("registered", output.format_time(worker.register_time)),
        ("revision", worker.revision),
        ("labels", output.format_labels(worker.labels)),
        *zip(("free CPUs", "free memory", "sandboxes"), _capacity(worker), strict=True),
        ("free GPUs", _gpus(worker)),
        ("default runtime", worker.default_runtime_id),
        *output.runtime_fields(worker.default_runtime),
    ]
    restorable = zip(worker.restorable_runtime_ids, worker.restorable_runtimes, strict=True)
    for runtime_id, runtime in restorable:
        values += [("restorable runtime", runtime_id), *output.runtime_fields(runtime)]
    output.details(response, values, json=common.json)


@app.command
def delete(worker_id: str, /, *, common: Common = Common()) -> None:
    """Remove a worker and its reservations. If it is still running, it registers again.

    $ rewarm worker delete gpu-3

    Args:
        worker_id: The worker's id.
    """
    response = common.connect().delete_worker(worker_id=worker_id)
    line = f"Deleted worker {worker_id}." if response.deleted else f"No worker {worker_id}."
    output.result(response, line, json=common.json)


@app.command(usage="rewarm worker drain [OPTIONS] [WORKER_ID]")
def drain(
    worker_id: str = "",
    /,
    *,
    pool: str = "",
    reason: str | None = None,
    evacuate: Annotated[bool | None, Parameter(negative="--no-evacuate")] = None,
    wait: bool = False,
    common: Common = Common(),
) -> None:
    """Stop placing sandboxes on a worker or a pool, and optionally move its sandboxes away.

    With --evacuate, this returns once nothing more can move, and exits with 3 if any sandbox is
    stuck. The evacuation goes on without this command, for as long as the drain lasts.

    $ rewarm worker drain gpu-3 --reason "new disk"
    $ rewarm worker drain --pool gpu --evacuate --wait

    Args:
        worker_id: The worker's id. Leave it out with --pool.
        pool: Drain this pool instead of one worker.
        reason: The reason, shown with each rejection. Default: the existing drain's.
        evacuate: Move the sandboxes to other workers; --no-evacuate stops that. Default: keep the
            existing drain's setting.
        wait: Return only once no sandbox is left.
    """
    _check_target(worker_id, pool)
    client, target = common.connect(), evacuation.Target(worker_id, pool)
    # An unknown pool fails here, so that a typo cannot look like an empty pool.
    first_plan = target.plan(client) if evacuate or wait else None
    existing = target.find_drain(client) or pb.Drain()
    response = client.drain_worker(
        worker_id=worker_id,
        pool=pool,
        reason=existing.reason if reason is None else reason,
        evacuate=existing.evacuate if evacuate is None else evacuate,
    )
    line = f"Drained {target}" + (f" ({count(response.worker_count, 'worker')})." if pool else ".")
    if existing.evacuate and evacuate is None:
        line += " Its evacuation continues; --no-evacuate ends that."
    elif existing.evacuate and not evacuate:
        line += " Its evacuation has ended."
    if first_plan is None:
        output.result(response, line, json=common.json)
        return
    output.warn(line)
    plan = evacuation.follow(client, response.drain, first_plan, wait=wait)
    if common.json:
        output.print_json(output.to_dict(response) | {"plan": plan})
    else:
        following.show_result(plan, str(target), "evacuation")
    evacuation.warn_stranded(target, plan)
    if plan.stuck_count:
        sys.exit(Exit.ANSWER_IS_NO)


@app.command(usage="rewarm worker resume [OPTIONS] [WORKER_ID]")
def resume(
    worker_id: str = "",
    /,
    *,
    pool: str = "",
    reason: str = "",
    common: Common = Common(),
) -> None:
    """Remove the drain from a worker or a pool, and end its evacuation.

    $ rewarm worker resume gpu-3

    Args:
        worker_id: The worker's id. Leave it out with --pool.
        pool: Resume this pool instead of one worker.
        reason: The reason, for the audit log.
    """
    _check_target(worker_id, pool)
    response = common.connect().resume_worker(worker_id=worker_id, pool=pool, reason=reason)
    target = f"pool {pool}" if pool else worker_id
    absent = f"No drain of its own on {target}; see `rewarm worker drains`."
    output.result(response, f"Resumed {target}." if response.resumed else absent, json=common.json)


@app.command
def drains(*, flags: ListFlags = ListFlags()) -> None:
    """List the active drains, and whether each evacuates.

    $ rewarm worker drains
    """
    headers = ("WORKER", "POOL", "SINCE", "EVACUATE", "REASON")
    listing = Listing("drains", headers, _drain_row, attrgetter("worker_id", "pool"))
    listing.show(flags, lambda client: client.iter_drains(page_size=PAGE_SIZE))


def _check_target(worker_id: str, pool: str) -> None:
    if bool(worker_id) == bool(pool):
        raise UsageError("name either a worker, or a pool with --pool")


def _stream_updates(client: clients.Client, pool: str) -> Iterator[Update[pb.Worker]]:
    """Yield updates from the server's stream, since a large fleet is too costly to poll."""
    return follow_stream(
        client.watch_workers(), attrgetter("worker"), lambda worker: pool in ("", worker.pool)
    )


def _row(worker: pb.Worker) -> tuple[Cell, ...]:
    return *_identity(worker), *_capacity(worker)


def _watched_row(worker: pb.Worker) -> tuple[Cell, ...]:
    return *_identity(worker), _reason(worker)


def _drain_row(drain: pb.Drain) -> tuple[Cell, ...]:
    since, evacuates = output.format_time(drain.create_time), "yes" if drain.evacuate else "no"
    return drain.worker_id, drain.pool, since, evacuates, drain.reason


def _identity(worker: pb.Worker) -> tuple[Cell, ...]:
    runtime = worker.default_runtime.sandbox_class, worker.default_runtime_id
    return worker.worker_id, _state(worker.state), worker.pool, *runtime


def _reason(worker: pb.Worker) -> str:
    cold_only = worker.cold_only_reason and f"cold starts only: {worker.cold_only_reason}"
    return worker.state_reason or cold_only


@cache
def _state(state: int) -> Cell:
    word = format_enum(pb.WorkerState, state)
    return output.Styled(word, _STATE_STYLES.get(word, "warning"))


def _capacity(worker: pb.Worker) -> tuple[str, str, str]:
    free, total = worker.free, worker.capacity
    cpus, memory, slots = _totals(total.cpu_millis, total.memory_bytes, total.max_sandboxes)
    return (
        format_cpus(free.cpu_millis) + cpus,
        format_bytes(free.memory_bytes) + memory,
        f"{worker.sandbox_count}{slots}",
    )


@lru_cache(1024)
def _totals(cpu_millis: int, memory_bytes: int, max_sandboxes: int) -> tuple[str, str, str]:
    slots = f"/{max_sandboxes}" if max_sandboxes else ""
    return f"/{format_cpus(cpu_millis)}", f"/{format_bytes(memory_bytes)}", slots


def _gpus(worker: pb.Worker) -> str:
    total = worker.capacity
    physical = f"{worker.free.gpu_count}/{total.gpu_count} {total.gpu_type}"
    return ", ".join(
        [physical] * bool(total.gpu_count) + ["can attach virtual GPUs"] * total.gpu_virtualized
    )
