"""rewarm coverage, plan, baseline and events"""

import sys
import time
from itertools import islice
from typing import Annotated, Literal

from cyclopts import Parameter

from rewarm import v1 as pb
from rewarm.cli import inputs, output
from rewarm.cli.common import Common
from rewarm.cli.inputs import Count
from rewarm.cli.output import Cell
from rewarm.errors import SetupError
from rewarm.text import count, enum_word, some

EXIT_STRANDS = 3
Kind = Literal["runtime-changed", "worker-lost", "restore-failed", "cold-start", "purge-paused"]


def coverage(*, common: Common = Common()) -> None:
    """Count the snapshots of each runtime, and the workers that can restore them."""
    with common.connect() as client:
        response = client.get_coverage()
    if common.json:
        output.as_json(response)
        return
    rows = (
        (each.runtime_id, each.sandbox_class, each.snapshot_count, each.worker_count, _risk(each))
        for each in response.runtimes
    )
    output.table(("RUNTIME", "CLASS", "SNAPSHOTS", "WORKERS", "RISK"), rows, "No snapshots.")
    if response.snapshot_count:
        output.say(
            f"{count(response.snapshot_count, 'snapshot')}: {response.stranded_count:,} stranded, "
            f"{response.single_worker_count:,} down to one worker."
        )


def _risk(row: pb.RuntimeCoverage) -> Cell:
    counts = {"STRANDED": row.stranded_count, "ON ONE WORKER": row.single_worker_count}
    words = ", ".join(f"{number:,} {word}" for word, number in counts.items() if number)
    return output.styled(words, "bold red" if row.stranded_count else "yellow")


def plan(
    *,
    remove_worker: tuple[str, ...] = (),
    remove_pool: tuple[str, ...] = (),
    retire_runtime: tuple[str, ...] = (),
    common: Common = Common(),
) -> None:
    """Say which snapshots a change would strand. Changes nothing; exits with 3 if any would be.

    Args:
        remove_worker: A worker that would go. Repeatable.
        remove_pool: A pool that would go. Repeatable.
        retire_runtime: The id of a runtime that every worker would drop. Repeatable.
    """
    if not (remove_worker or remove_pool or retire_runtime):
        raise SetupError("give --remove-worker, --remove-pool or --retire-runtime")
    with common.connect() as client:
        response = client.plan_change(
            remove_worker_ids=remove_worker,
            remove_pools=remove_pool,
            retire_runtime_ids=retire_runtime,
        )
    if common.json:
        output.as_json(response)
    else:
        _show_plan(response)
    if response.stranded_count:
        sys.exit(EXIT_STRANDS)


def _show_plan(response: pb.PlanChangeResponse) -> None:
    rows = (
        (
            each.runtime_id,
            each.snapshot_count,
            f"{each.workers_before} -> {each.workers_after}",
            output.styled(each.stranded_count, "bold red" if each.stranded_count else ""),
            some(each.last_holder_worker_ids, 5),
        )
        for each in response.runtimes
    )
    headers = ("RUNTIME", "SNAPSHOTS", "WORKERS", "STRANDED", "LAST HOLDERS")
    output.table(headers, rows, "No snapshot would lose a worker.")
    if response.stranded_count:
        stranded = count(response.stranded_count, "snapshot")
        output.say(f"Not safe: {stranded} would be stranded; see `snapshot list --runtime-id`.")
    else:
        output.say("Safe: no snapshot would be stranded.")


def baseline(pool: str = "default", *, common: Common = Common()) -> None:
    """Show the CPU features common to a pool's workers, and what each CPU model gives up.

    Args:
        pool: The pool.
    """
    with common.connect() as client:
        response = client.get_cpu_baseline(pool=pool)
    if common.json:
        output.as_json(response)
        return
    if not response.baselines:
        output.warn(f"Pool {pool} has no live gvisor workers that report CPU features.")
    for found in response.baselines:
        output.say(
            f"runsc {found.gvisor_asset_hash} on {found.architecture}: "
            f"{count(found.worker_count, 'worker')} share {len(found.cpu_features)} features"
        )
        output.say(",".join(found.cpu_features))
        rows = (
            (each.name or some(each.worker_ids, 3), each.worker_count, " ".join(each.lost_features))
            for each in found.models
        )
        output.table(("CPU", "WORKERS", "GIVES UP"), rows)
        output.say("")


def events(
    *,
    kind: Kind | None = None,
    pool: str = "",
    since: str | None = None,
    group_by: Annotated[
        tuple[Literal["pool", "attribute"], ...], Parameter(consume_multiple=True)
    ] = (),
    limit: Count = 100,
    common: Common = Common(),
) -> None:
    """Show runtime changes, lost workers, failed restores and cold starts, newest first.

    Args:
        kind: Only this kind.
        pool: Only this pool's.
        since: Only since this time, or this long ago, such as 2h.
        group_by: Count them by kind and by pool, attribute or both.
        limit: The most to list; 0 for all.
    """
    request = pb.ListEventsRequest(
        kind=pb.EventKind.Value(f"EVENT_KIND_{(kind or 'unspecified').upper().replace('-', '_')}"),
        pool=pool,
        since_time=inputs.moment(since, time.time()),
        group_by_pool="pool" in group_by,
        group_by_attribute="attribute" in group_by,
        page_size=limit or 1000,
    )
    with common.connect() as client:
        if group_by:
            response = client.list_events(request)
        else:
            response = pb.ListEventsResponse(
                events=islice(client.iter_events(request), limit or None)
            )
    if common.json:
        output.as_json(response)
    elif group_by:
        headers = ("KIND", "POOL", "ATTRIBUTE", "EVENTS", "FIRST", "LAST")
        output.table(headers, map(_group_row, response.groups), "No events.")
    else:
        headers = ("TIME", "KIND", "POOL", "WORKER", "ATTRIBUTES", "DETAIL")
        output.table(headers, map(_event_row, response.events), "No events.")


def _kind(kind: pb.EventKind.ValueType) -> str:
    return enum_word(pb.EventKind.Name(kind), "EVENT_KIND_")


def _event_row(event: pb.Event) -> tuple[Cell, ...]:
    detail = f"sandbox {event.sandbox_id}: {event.detail}" if event.sandbox_id else event.detail
    shown = output.styled(detail, "bold red" if event.orphaned_runtime_ids else "")
    where = event.pool, event.worker_id, some(event.attributes, 3)
    return output.time(event.time), _kind(event.kind), *where, shown


def _group_row(group: pb.EventGroup) -> tuple[Cell, ...]:
    span = output.time(group.first_time), output.time(group.last_time)
    return _kind(group.kind), group.pool, group.attribute, group.event_count, *span
