"""The fleet in a few numbers. It counts bitmaps, and so costs little at any size."""

import heapq
from collections.abc import Iterator

from rewarm import v1 as pb
from rewarm_server.fleet.bitmaps import Slots
from rewarm_server.fleet.state import Fleet
from rewarm_server.fleet.worker_index import LOST_IN_MASS_LOSS

MAX_POOLS = 1000


def summarise(fleet: Fleet) -> pb.GetFleetSummaryResponse:
    workers = fleet.workers
    shown = heapq.nsmallest(
        MAX_POOLS,
        workers.by_pool,
        key=lambda pool: (worst_first(fleet, workers.by_pool[pool]), pool),
    )
    return pb.GetFleetSummaryResponse(
        total=tally(fleet, workers.everyone),
        pools=(tally(fleet, workers.by_pool[pool], pool) for pool in shown),
        pool_count=len(workers.by_pool),
        runtime_count=len(fleet.runtimes.by_id),
        sandbox_count=len(fleet.reporters),
        machine_count=len(fleet.machines),
        drain_count=len(fleet.drains),
        block_count=len(fleet.runtimes.blocks),
        pending_revocation_count=len(fleet.thunder.revoking),
        purge_paused=LOST_IN_MASS_LOSS in workers.by_status,
    )


def worst_first(fleet: Fleet, slots: Slots) -> tuple[int, int]:
    """Sorts by how many are not ready, and then by how many there are."""
    return slots.intersection_cardinality(fleet.workers.ready) - len(slots), -len(slots)


def tally(fleet: Fleet, slots: Slots, pool: str = "") -> pb.WorkerTally:
    ready, room = slots & fleet.workers.ready, fleet.capacity

    def in_state(state: int) -> int:
        return slots.intersection_cardinality(fleet.workers.by_state.of(state))

    # Each worker's amounts fit a field, but their sum need not.
    cpu, memory, gpus = (
        min(amounts.total(ready), 2**63 - 1)
        for amounts in (room.cpu_millis, room.memory_bytes, room.gpu_count)
    )
    return pb.WorkerTally(
        pool=pool,
        worker_count=len(slots),
        ready_count=len(ready),
        draining_count=in_state(pb.WORKER_STATE_DRAINING),
        unhealthy_count=in_state(pb.WORKER_STATE_UNHEALTHY),
        lost_count=in_state(pb.WORKER_STATE_LOST),
        free_cpu_millis=cpu,
        free_memory_bytes=memory,
        free_gpu_count=gpus,
    )


def offered(fleet: Fleet, after: str) -> Iterator[tuple[str, pb.OfferedRuntime]]:
    """The workers' runtimes, in the order of their ids."""
    index = fleet.runtimes
    for runtime_id in sorted(each for each in index.by_id if each > after):
        slots = index.offering[runtime_id]
        lineup = fleet.workers.by_slot[slots.min()].runtimes
        named = next(each for each in lineup if each.runtime.id == runtime_id)
        entry = pb.OfferedRuntime(
            runtime_id=runtime_id,
            runtime=named.to_proto(),
            worker_count=len(slots),
            default_worker_count=len(index.defaulting.of(runtime_id)),
        )
        yield runtime_id, entry
