"""rewarm status"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from rewarm._values.text import count, enum_word
from rewarm._values.units import format_bytes, format_cpus
from rewarm.cli import output
from rewarm.cli.common import Common
from rewarm.cli.lazy import pb, times
from rewarm.cli.output import Cell, Styled

# With these, the worst case is 23 lines.
_SHOWN_POOLS, _SHOWN_CONCERNS = 6, 6
_RECENT_SECONDS = 3600


def status(*, common: Common = Common()) -> None:
    """Sum up the fleet on one screen.

    $ rewarm status
    """
    with common.connect() as client:
        caller = client.get_caller()
        fleet, coverage = client.get_fleet_summary(), client.get_coverage()
        since = times.timestamp(caller.server_time.seconds - _RECENT_SECONDS)
        groups = client.list_events(since_time=since, group_by_pool=True).groups
    recent = Counter[str]()
    for group in groups:
        recent[enum_word(pb.EventKind, group.kind)] += group.event_count
    if common.json:
        snapshots = output.as_dict(coverage)
        del snapshots["runtimes"]
        about = {"namespace": caller.token.namespace, "server_version": caller.server_version}
        output.as_json(about | {"fleet": fleet, "snapshots": snapshots, "last_hour": recent})
        return
    where = f"{common.server}, version {caller.server_version}, namespace {caller.token.namespace}"
    output.fields([("server", where), *_totals(fleet, coverage)])
    _show_pools(fleet.pools[:_SHOWN_POOLS], fleet.pool_count)
    output.say()
    if concerns := list(_concerns(fleet, coverage, recent)):
        output.table(("NEEDS A LOOK", "SEE"), concerns[:_SHOWN_CONCERNS])
    else:
        output.say(Styled("Nothing needs a look.", "good"))


def _totals(
    fleet: pb.GetFleetSummaryResponse, coverage: pb.GetCoverageResponse
) -> list[tuple[str, Cell]]:
    total = fleet.total
    spread = f"{count(fleet.pool_count, 'pool')}, with {count(fleet.runtime_count, 'runtime')}"
    cpus, memory, gpus = _room(total)
    return [
        ("workers", f"{total.ready_count:,} of {total.worker_count:,} ready, in {spread}"),
        ("free", f"{cpus} CPUs, {memory} of memory, {gpus} GPUs"),
        ("sandboxes", f"{fleet.sandbox_count:,}"),
        ("snapshots", f"{coverage.snapshot_count:,}"),
        ("machines", f"{fleet.machine_count:,}" if fleet.machine_count else ""),
    ]


def _show_pools(pools: Sequence[pb.WorkerTally], of: int) -> None:
    if not pools:
        return
    output.say()
    rows = (
        (
            each.pool,
            each.ready_count,
            Styled(each.draining_count, "doubtful" if each.draining_count else ""),
            Styled(each.unhealthy_count, "doubtful" if each.unhealthy_count else ""),
            Styled(each.lost_count, "bad" if each.lost_count else ""),
            *_room(each),
        )
        for each in pools
    )
    states = ("READY", "DRAINING", "UNHEALTHY", "LOST")
    output.table(("POOL", *states, "FREE CPUS", "MEMORY", "GPUS"), rows, wrap=0)
    if of > len(pools):
        output.say(f"and {of - len(pools):,} more; see `rewarm pool list`")


def _room(tally: pb.WorkerTally) -> tuple[str, str, int]:
    cpus, memory = format_cpus(tally.free_cpu_millis), format_bytes(tally.free_memory_bytes)
    return cpus, memory, tally.free_gpu_count


def _concerns(
    fleet: pb.GetFleetSummaryResponse, coverage: pb.GetCoverageResponse, recent: Counter[str]
) -> Iterator[tuple[Cell, str]]:
    """The gravest first, each with the command that tells more."""
    total = fleet.total
    if not total.worker_count:
        yield (
            Styled("no worker is registered in this namespace", "bad"),
            "rewarm doctor, on a worker's host",
        )
    lost = "lost; purging is paused" if fleet.purge_paused else "lost"
    last_hour = "in the last hour", "events --since 1h"
    grave = [
        (coverage.stranded_count, "snapshot", "stranded", "coverage"),
        (total.lost_count, "worker", lost, "worker list"),
        (recent["restore-failed"], "failed restore", *last_hour),
    ]
    lesser = [
        (total.unhealthy_count, "worker", "unhealthy", "worker list"),
        (fleet.pending_revocation_count, "revocation", "pending at Thunder", "thunder list"),
        (recent["cold-start"], "unwanted cold start", *last_hour),
        (coverage.single_worker_count, "snapshot", "down to one worker", "coverage"),
        (fleet.block_count, "block", "in force", "runtime blocks"),
        (fleet.drain_count, "drain", "in force", "worker drains"),
    ]
    for concern in (*grave, *lesser):
        number, noun, how, command = concern
        if number:
            text = Styled(f"{count(number, noun)} {how}", "bad" if concern in grave else "doubtful")
            yield text, f"rewarm {command}"
