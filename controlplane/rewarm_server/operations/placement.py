"""The placement loop, which Reserve and every launch share, and the reporting of restores."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import nullcontext
from random import random
from typing import TypeVar

from rewarm import v1 as pb
from rewarm.errors import OVERLOADED, ResourceExhausted, RewarmError
from rewarm_server import metrics
from rewarm_server.access.caller import ROOT, Caller
from rewarm_server.fleet import keys
from rewarm_server.fleet.model import Reservation
from rewarm_server.fleet.state import Fleet
from rewarm_server.fleet.zone_capacity import NoRoomForVirtualGpus
from rewarm_server.operations.context import Namespace
from rewarm_server.scheduling import batches, outcomes, starts
from rewarm_server.scheduling.batches import Answer
from rewarm_server.scheduling.reservations import ReserveSpec
from rewarm_server.scheduling.starts import Placement, Start
from rewarm_server.store.base import StoreFull
from rewarm_server.store.edit import retry_on_conflict

T = TypeVar("T")

# A batch commits at most this many requests at once, since deciding them blocks the event loop.
_REQUESTS_PER_COMMIT = 100
# Each namespace may have this many batched requests waiting on a replica: a few seconds of work.
MAX_BATCHED_REQUESTS = 20_000
# The key of the batches' lock. It cannot collide with a worker's id, which has no slash.
_BATCH_LOCK = "/batch"

Decide = Callable[[Fleet, str], Placement[T]]


async def place(namespace: Namespace, decide: Decide[T]) -> Placement[T]:
    """Choose a worker and commit the placement, retrying after each conflict.

    `decide` takes the fleet and the id of a preferred worker, which may be empty.
    """
    is_retry = False

    async def attempt() -> Placement[T]:
        nonlocal is_retry
        must_queue, is_retry = is_retry and namespace.batched_requests, True
        # A retry queues with the batches, whose commits could otherwise conflict with it forever.
        async with namespace.placement_locks.acquire(_BATCH_LOCK) if must_queue else nullcontext():
            return await _try_to_place(namespace, decide)

    try:
        return await retry_on_conflict(attempt)
    except NoRoomForVirtualGpus:
        if not await _refresh_zones(namespace):
            raise
    return await retry_on_conflict(attempt)


async def _try_to_place(namespace: Namespace, decide: Decide[T]) -> Placement[T]:
    mirror = namespace.mirror
    placement = await mirror.decide(lambda fleet: decide(fleet, ""))
    if placement.start and placement.start.is_fallback:
        # Like a refusal, a fallback to a cold start must be based on the latest state.
        placement = decide(await mirror.latest(), "")
    worker_id = placement.worker_id
    # Placements in one zone, or on one worker, conflict. So a replica commits one at a time.
    zone_turns = filter(keys.is_zone_turn, placement.edit.writes)
    async with namespace.placement_locks.acquire(next(zone_turns, worker_id)) as waited:
        if waited:
            placement = await mirror.decide(lambda fleet: decide(fleet, worker_id))
        await mirror.commit(placement.edit)
    return placement


async def _refresh_zones(namespace: Namespace) -> bool:
    """Ask Thunder again before a refusal of virtual GPUs. Return whether to decide again."""
    return bool(namespace.broker and await namespace.broker.surveyor.refresh_if_old())


async def reserve(namespace: Namespace, spec: ReserveSpec) -> Reservation:
    """Reserve capacity for a sandbox that the caller will start itself."""
    now = namespace.mirror.now
    placement = await place(
        namespace, lambda fleet, prefer: batches.place_one(fleet, spec, now(), random(), prefer)
    )
    count_start(namespace, placement.start)
    return placement.result


async def reserve_batch(
    namespace: Namespace, specs: Sequence[ReserveSpec]
) -> AsyncIterator[Reservation | RewarmError]:
    """Reserve for each spec in order, and yield its reservation or its refusal."""
    if namespace.batched_requests + len(specs) > MAX_BATCHED_REQUESTS:
        raise ResourceExhausted(OVERLOADED, "too many batches are waiting; retry with backoff")
    namespace.batched_requests += len(specs)
    try:
        async for result, start in _answer_batch(namespace, specs):
            count_start(namespace, start)
            yield result
    finally:
        namespace.batched_requests -= len(specs)


async def _answer_batch(
    namespace: Namespace, specs: Sequence[ReserveSpec]
) -> AsyncIterator[Answer]:
    # Refusals and cold starts must be based on the latest state. One read serves them all.
    await namespace.mirror.latest()
    limit, has_fresh_zones = _REQUESTS_PER_COMMIT, False
    while specs:
        try:
            answers = await _reserve_run(namespace, specs[:limit], has_fresh_zones)
        except NoRoomForVirtualGpus:
            await _refresh_zones(namespace)
            has_fresh_zones = True
            continue
        except StoreFull as refusal:
            # A full store still takes renewals, so find the request that it has refused.
            answers = [Answer(refusal)] if limit == 1 else []
        specs, limit = specs[len(answers) :], min(2 * len(answers) or 1, _REQUESTS_PER_COMMIT)
        for answer in answers:
            yield answer


async def _reserve_run(
    namespace: Namespace, specs: Sequence[ReserveSpec], has_fresh_zones: bool
) -> list[Answer]:
    """Answer one or more of the first specs in one commit."""
    now = namespace.mirror.now

    async def attempt() -> list[Answer]:
        nonlocal specs
        # Halve the run after each conflict, so that a batch also progresses in a busy fleet.
        run, specs = specs, specs[: (len(specs) + 1) // 2]

        def decide(fleet: Fleet, prefer: str) -> Placement[list[Answer]]:
            return batches.place_run(fleet, run, now(), random, prefer, has_fresh_zones)

        return (await _try_to_place(namespace, decide)).result

    # Two runs that were decided on the same view would nearly always conflict.
    async with namespace.placement_locks.acquire(_BATCH_LOCK):
        return await retry_on_conflict(attempt)


async def report_restore(
    namespace: Namespace,
    request: pb.ReportRestoreRequest,
    caller: Caller,
    snapshot_id: str = "",
    *,
    demote: bool = True,
) -> None:
    """Record a restore's outcome. With `demote`, a failure lowers the worker's rank."""
    mirror = namespace.mirror
    changes = await mirror.transact(
        lambda fleet: outcomes.record(fleet, request, caller, mirror.now(), snapshot_id, demote)
    )
    if changes.has_failed:
        metrics.count_failed_restore(namespace.name, changes.pool)
    if changes.has_started_cold:
        count_start(namespace, Start(changes.pool, starts.RESTORE_FAILED))


async def report_launch(
    namespace: Namespace, launch: pb.Sandbox, error: RewarmError | None, *, demote: bool = False
) -> None:
    """Record the outcome of a restore that the server itself has launched."""
    report = pb.ReportRestoreRequest(
        sandbox_id=launch.sandbox_id,
        worker_id=launch.worker_id,
        outcome=pb.RESTORE_OUTCOME_FAILED if error else pb.RESTORE_OUTCOME_SUCCEEDED,
        detail=str(error or ""),
    )
    snapshot_id = launch.resumed_snapshot_id or launch.snapshot_id
    await report_restore(namespace, report, ROOT, snapshot_id, demote=demote)


def count_start(namespace: Namespace, start: Start | None) -> None:
    if start:
        metrics.count_start(namespace.name, start.pool, start.kind, start.reason)
