"""What Reserve and Release change."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

from rewarm import v1 as pb
from rewarm._values.times import seconds
from rewarm.errors import (
    AlreadyExists,
    FailedPrecondition,
    InvalidArgument,
    ResourceExhausted,
    RewarmError,
)
from rewarm_server.fleet import history, keys, runtimes
from rewarm_server.fleet.model import Reservation, Worker
from rewarm_server.fleet.state import Fleet
from rewarm_server.scheduling import queries, rejections, selection
from rewarm_server.scheduling.selection import LaunchRequirements, Query
from rewarm_server.snapshots.entries import RestoreRequirements, not_found
from rewarm_server.store.edit import Edit
from rewarm_server.thunder import enrollments

DEFAULT_TTL = 60.0


class ReserveSpec(NamedTuple):
    """A Reserve request, and what it needs: None for a cold start or an unknown snapshot."""

    request: pb.ReserveRequest
    need: RestoreRequirements | None
    hosting: LaunchRequirements | None = None
    failed_on: Sequence[str] = ()
    """Workers on which the restore has failed, and which may only start it cold."""
    failures: str = ""
    """What has gone wrong so far."""

    @property
    def ttl(self) -> float:
        return seconds(self.request.ttl) or DEFAULT_TTL

    def query(self) -> Query:
        request, need = self.request, self.need
        return queries.from_request(request, need)._replace(
            sandbox_class=need.stamp.runtime.sandbox_class if need else request.sandbox_class,
            excluded=[*request.exclude_worker_ids, *self.failed_on],
            hosting=self.hosting,
        )

    def digest(self) -> bytes:
        """The same for a retry, whatever its order of attributes and ids, or its ttl."""
        request = self.request
        runtime_id = runtimes.parse(request.runtime).id if request.HasField("runtime") else ""
        query = queries.from_request(request, None)
        meaning = (
            *(request.snapshot_id, runtime_id, request.worker_id, request.sandbox_class),
            *(request.allow_cold_start, *query.resources, query.pool),
            *(list(query.labels), sorted({*query.excluded, *self.failed_on})),
        )
        return hashlib.sha256(ascii(meaning).encode()).digest()[:16]


def reserve(
    fleet: Fleet, order: ReserveSpec, now: float, chance: float, prefer: str = ""
) -> tuple[Edit, Reservation]:
    """Place a sandbox, on the worker `prefer` if that one fits, or renew its reservation."""
    request, need = order.request, order.need
    key = keys.RESERVATIONS + request.sandbox_id
    if existing := fleet.reservations.get(request.sandbox_id):
        return _renew(existing, order)
    _check_order(fleet, order)
    query, edit = order.query(), Edit()
    cold_reason = "" if need else "the request names no snapshot or runtime"
    if (choice := _choose(fleet, query, chance, prefer)) is None:
        choice, cold_reason = _fall_back(fleet, query, order, chance, prefer)
        history.record(edit, now, _cold_start(request, query, choice[0], cold_reason))
    worker, runtime_id = choice
    reservation = Reservation(
        sandbox_id=request.sandbox_id,
        worker_id=worker.id,
        address=worker.address,
        runtime_id=runtime_id,
        cold_reason=cold_reason,
        resources=query.resources,
        snapshot_id=request.snapshot_id,
        request_digest=order.digest(),
        runs_under=need.stamp if need and not cold_reason else worker.runtimes[0],
        ttl=order.ttl,
        create_time=now,
    )
    edit.read(keys.WORKERS + worker.id, keys.REPORTS + worker.id, keys.BLOCKS)
    edit.read(keys.drain(worker_id=worker.id), keys.drain(pool=worker.pool))
    edit.read(keys.mark("sandbox", request.sandbox_id))
    edit.put(keys.TURNS + worker.id, b"").put(key, reservation.to_record())
    return edit.lease(key, reservation.ttl), reservation


def release(fleet: Fleet, sandbox_id: str) -> tuple[Edit, bool]:
    edit, held = Edit(keys.RESERVATIONS + sandbox_id), fleet.reservations.get(sandbox_id)
    # After the store was lost, only its worker's report tells where a sandbox is.
    for worker_id in [held.worker_id] if held else fleet.reporters.get(sandbox_id, ()):
        free_sandbox(edit, fleet, worker_id, sandbox_id)
    return edit, held is not None


def expire(fleet: Fleet, reservation: Reservation) -> Edit:
    """Its ttl is up. Once reported, it lasts until the sandbox ends."""
    key = keys.RESERVATIONS + reservation.sandbox_id
    edit = Edit(keys.REPORTS + reservation.worker_id)
    if reservation.sandbox_id in fleet.report(reservation.worker_id).sandboxes:
        return edit.lease(key, None)
    return free_sandbox(edit, fleet, reservation.worker_id, reservation.sandbox_id)


def free_sandbox(edit: Edit, fleet: Fleet, worker_id: str, sandbox_id: str) -> Edit:
    """Free what the sandbox holds on this worker: its capacity and its virtual GPUs."""
    if fleet.reservation_on(worker_id, sandbox_id):
        edit.delete(keys.RESERVATIONS + sandbox_id)
    enrollments.end_client(edit, fleet, worker_id, sandbox_id)
    return edit


def _renew(existing: Reservation, order: ReserveSpec) -> tuple[Edit, Reservation]:
    if existing.request_digest != order.digest():
        raise AlreadyExists(
            "SANDBOX_ALREADY_RESERVED",
            f'sandbox "{existing.sandbox_id}" is reserved on worker "{existing.worker_id}" by a '
            "different request; release it first, or use another id",
        )
    key = keys.RESERVATIONS + existing.sandbox_id
    edit = Edit(key).lease(key, order.ttl)
    if order.ttl != existing.ttl:
        edit.put(key, existing._replace(ttl=order.ttl).to_record())
    return edit, existing


def _check_order(fleet: Fleet, order: ReserveSpec) -> None:
    request, need = order.request, order.need
    if reporters := fleet.reporters.get(request.sandbox_id):
        raise AlreadyExists(
            "SANDBOX_RUNNING",
            f'worker "{reporters[0]}" reports sandbox "{request.sandbox_id}" as running; '
            "stop it first, or use another id",
        )
    if request.snapshot_id and not need:
        raise not_found(request.snapshot_id)
    if need and request.sandbox_class not in ("", needed := need.stamp.runtime.sandbox_class):
        fault = f"is {request.sandbox_class}, but the runtime to restore is {needed}"
        raise InvalidArgument.of([("sandbox_class", fault)])
    if request.worker_id:
        fleet.worker(request.worker_id)


def _choose(fleet: Fleet, query: Query, chance: float, prefer: str) -> tuple[Worker, str] | None:
    reach = selection.compatible_workers(fleet, query)
    slots = selection.fitting(fleet, query, reach)
    if prefer:
        slots = slots & fleet.workers.named([prefer]) or slots
    for slot in selection.ranked(fleet, query, slots, 1, chance):
        return fleet.workers.by_slot[slot], reach.matched[fleet.runtimes.lineups[slot]].decode()
    return None


def _fall_back(
    fleet: Fleet, query: Query, order: ReserveSpec, chance: float, prefer: str
) -> tuple[tuple[Worker, str], str]:
    """Nothing fits. Gives a worker for a cold start and the reason for it, or raises."""
    against = rejections.explain(fleet, query, selection.compatible_workers(fleet, query))
    verb = "restore" if query.need else "start"
    why = f"no worker can {verb} it now: {order.failures or rejections.summarise(against)}"
    if not (order.request.allow_cold_start and query.need):
        raise _refusal(why, against, against)
    cold = query._replace(need=None, excluded=order.request.exclude_worker_ids)
    # A rewarm-worker reads the spec from the snapshot's manifest. Another scheduler has its own.
    if not query.hosting:
        cold = cold._replace(holders=(), local_only=False, files=None)
    if choice := _choose(fleet, cold, chance, prefer):
        return choice, why
    against_cold = rejections.explain(fleet, cold, selection.compatible_workers(fleet, cold))
    why += f". Nor can one start it cold: {rejections.summarise(against_cold)}"
    raise _refusal(why, against, against + against_cold)


def _refusal(why: str, details: list[pb.Rejection], every: list[pb.Rejection]) -> RewarmError:
    if any(each.reason == pb.REJECTION_REASON_NO_ROOM for each in every):
        return ResourceExhausted("NO_ROOM", why, details)
    return FailedPrecondition("NO_COMPATIBLE_WORKER", why, details)


def _cold_start(request: pb.ReserveRequest, query: Query, worker: Worker, why: str) -> pb.Event:
    miss = query.need and rejections.closest(query.need, (each.runtime for each in worker.runtimes))
    return pb.Event(
        kind=pb.EVENT_KIND_COLD_START,
        worker_id=worker.id,
        pool=worker.pool,
        sandbox_id=request.sandbox_id,
        snapshot_id=request.snapshot_id,
        attributes=[miss.attribute] if miss and miss.attribute else [],
        detail=why,
    )
