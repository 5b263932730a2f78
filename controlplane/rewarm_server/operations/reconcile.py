"""Reconciles a pool with its orchestrator's list of workers, by deleting stale registrations."""

from itertools import compress

from rewarm import v1 as pb
from rewarm_server.fleet import keys
from rewarm_server.operations.context import Namespace
from rewarm_server.pools import stale
from rewarm_server.store.base import GRACE_FACTOR
from rewarm_server.store.edit import Conflict, retry_on_conflict
from rewarm_server.workers import registration


async def reconcile_pool(
    namespace: Namespace, request: pb.ReconcilePoolRequest
) -> pb.ReconcilePoolResponse:
    mirror = namespace.mirror
    deleted, spared = list[str](), set[str]()
    fleet = await mirror.latest()
    stale.check_list_matches(fleet, request)
    unlisted = stale.find_unlisted(fleet, request)
    repeats = await mirror.deadlines([keys.REPEATS + worker.id for worker in unlisted])
    # A worker that registers during this call is newer than the list, whatever list_time says.
    suspects = {
        worker.id: worker.register_time
        for worker, deadline in zip(unlisted, repeats, strict=True)
        if not stale.has_registered_again(deadline, request)
    }

    async def attempt() -> None:
        # A heartbeat changes no record, so a commit cannot depend on it. Read heartbeats last.
        if not request.force:
            spared.update(await _with_recent_heartbeat(namespace, list(suspects)))
        fleet = mirror.view
        workers = [
            worker
            for worker in stale.find_unlisted(fleet, request)
            if suspects.get(worker.id) == worker.register_time and worker.id not in spared
        ]
        if request.dry_run:
            deleted.extend(worker.id for worker in workers)
            return
        pool_key = keys.POOLS + request.pool
        edits = (registration.remove(fleet, worker).read(pool_key) for worker in workers)
        committed = await mirror.submit_all(edits)
        deleted.extend(worker.id for worker in compress(workers, committed))
        if not all(committed):
            raise Conflict

    await retry_on_conflict(attempt)
    return pb.ReconcilePoolResponse(
        deleted_worker_ids=sorted(deleted), spared_worker_ids=sorted(spared.difference(deleted))
    )


async def _with_recent_heartbeat(namespace: Namespace, worker_ids: list[str]) -> list[str]:
    """Return the ids of the workers that have sent a heartbeat within the last interval."""
    policy, clock = namespace.policy, await namespace.read_clock()
    now = clock.now
    # No heartbeat can arrive during an outage, so measure from the start of a recent one.
    if clock.grace_left(policy.lease) > 0:
        outage = (clock.grace_until - clock.up_since) / GRACE_FACTOR
        now = clock.up_since - outage
    deadlines = await namespace.mirror.deadlines([keys.HEARTBEATS + key for key in worker_ids])
    return [
        worker_id
        for worker_id, deadline in zip(worker_ids, deadlines, strict=True)
        if stale.has_recent_heartbeat(deadline, policy.heartbeat_interval, now)
    ]
