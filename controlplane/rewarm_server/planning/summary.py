"""The fleet's summary. It comes from bitmaps, and visits only the workers that share a host."""

import heapq
from collections import defaultdict
from collections.abc import Iterator

from rewarm import v1 as pb
from rewarm_server.fleet import zone_capacity
from rewarm_server.fleet.bitmaps import Slots
from rewarm_server.fleet.state import Fleet
from rewarm_server.fleet.worker_index import LOST_IN_MASS_LOSS

MAX_POOLS = 1000


def summarise(fleet: Fleet) -> pb.GetFleetSummaryResponse:
    workers = fleet.workers
    ranked = ((worst_first(fleet, slots), pool) for pool, slots in workers.by_pool.items())
    shown = [pool for _, pool in heapq.nsmallest(MAX_POOLS, ranked)]
    return pb.GetFleetSummaryResponse(
        total=tally(fleet, workers.all_slots),
        pools=(tally(fleet, workers.by_pool[pool], pool) for pool in shown),
        pool_count=len(workers.by_pool),
        runtime_count=len(fleet.runtimes.by_id),
        sandbox_count=len(fleet.reporters),
        suspended_count=fleet.sandboxes.suspended_count,
        machine_count=len(fleet.machines),
        drain_count=len(fleet.drains),
        evacuation_count=len(fleet.evacuations),
        block_count=len(fleet.runtimes.blocks),
        pending_revocation_count=len(fleet.thunder.revoking),
        purge_paused=LOST_IN_MASS_LOSS in workers.by_status,
        virtual_gpus=summarise_virtual_gpus(fleet) if fleet.zones else None,
    )


def summarise_virtual_gpus(fleet: Fleet) -> pb.VirtualGpuSummary:
    thunder = fleet.thunder
    rows = [row for zone_id in thunder.zones for row in zone_capacity.describe(fleet, zone_id)]
    return pb.VirtualGpuSummary(
        capacity=sum(row.capacity for row in rows),
        held=sum(row.held for row in rows),
        free=sum(row.free for row in rows),
        impaired_sandbox_count=len(thunder.impaired),
        unaccounted_client_count=sum(it.unaccounted_client_count for it in thunder.zones.values()),
        stale_zone_count=sum(bool(it.zone.list_error) for it in thunder.zones.values()),
        drained_machine_count=len(thunder.machine_drains),
    )


def worst_first(fleet: Fleet, slots: Slots) -> tuple[int, int]:
    """Return a sort key: the most workers that are not ready first, then the most workers."""
    return slots.intersection_cardinality(fleet.workers.ready) - len(slots), -len(slots)


def tally(fleet: Fleet, slots: Slots, pool: str = "") -> pb.WorkerTally:
    ready = slots & fleet.workers.ready

    def count_in(state: int) -> int:
        return slots.intersection_cardinality(fleet.workers.by_state.of(state))

    cpu, memory, gpus = _sum_free(fleet, ready)
    return pb.WorkerTally(
        pool=pool,
        worker_count=len(slots),
        ready_count=len(ready),
        draining_count=count_in(pb.WORKER_STATE_DRAINING),
        unhealthy_count=count_in(pb.WORKER_STATE_UNHEALTHY),
        lost_count=count_in(pb.WORKER_STATE_LOST),
        free_cpu_millis=cpu,
        free_memory_bytes=memory,
        free_gpu_count=gpus,
    )


def _sum_free(fleet: Fleet, slots: Slots) -> Iterator[int]:
    """Yield these workers' free CPU, memory and GPUs. A host that they share counts once."""
    sharing, capacity = slots & fleet.workers.sharing_a_host, fleet.capacity
    alone, hosts = slots - sharing, defaultdict[str, list[int]](list)
    for slot in sharing:
        hosts[fleet.workers.by_slot[slot].machine_id].append(slot)
    for amounts in (capacity.cpu_millis, capacity.memory_bytes, capacity.gpu_count):
        shared = sum(max(0, *(amounts.values[slot] for slot in host)) for host in hosts.values())
        # Each worker's amount fits in an int64, but the sum may not.
        yield min(amounts.total(alone) + shared, 2**63 - 1)


def iter_runtimes(fleet: Fleet, after: str) -> Iterator[tuple[str, pb.OfferedRuntime]]:
    """Yield the workers' runtimes whose ids come after `after`, in order."""
    index = fleet.runtimes
    for runtime_id in sorted(key for key in index.by_id if key > after):
        slots = index.by_runtime[runtime_id]
        runtimes = fleet.workers.by_slot[slots.min()].runtimes
        named = next(named for named in runtimes if named.runtime.id == runtime_id)
        entry = pb.OfferedRuntime(
            runtime_id=runtime_id,
            runtime=named.to_proto(),
            worker_count=len(slots),
            default_worker_count=len(index.by_default.of(runtime_id)),
            build=index.find_build(runtime_id),
            retired=index.is_retired(named.runtime),
        )
        yield runtime_id, entry
