"""Decides what Reserve, Release and the expiry of a reservation change."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

from rewarm import compat
from rewarm import v1 as pb
from rewarm._values.times import seconds
from rewarm.errors import AlreadyExists, FailedPrecondition, InvalidArgument, ResourceExhausted
from rewarm_server.fleet import history, keys, runtimes, zone_capacity
from rewarm_server.fleet.model import Reservation, Worker
from rewarm_server.fleet.state import Fleet
from rewarm_server.fleet.templates import class_of
from rewarm_server.scheduling import queries, rejections, selection
from rewarm_server.scheduling.selection import Query
from rewarm_server.scheduling.variants import VariantChoices
from rewarm_server.snapshots.entries import RestoreRequirements, not_found
from rewarm_server.store.edit import Edit
from rewarm_server.thunder import clients, enrollments

DEFAULT_TTL = 60.0
# A choice is a worker, and the id of its runtime that will run the sandbox.
_Choice = tuple[Worker, str]


class ReserveSpec(NamedTuple):
    request: pb.ReserveRequest
    requirements: RestoreRequirements | None
    """This is None for a cold start or an unknown snapshot."""
    is_launch: bool = False
    capabilities: Sequence[str] = ()
    cold_only_worker_ids: Sequence[str] = ()
    """The restore has failed on these workers, so they may only start the sandbox cold."""
    failure_summary: str = ""
    is_handover: bool = False
    """The sandbox continues from another launch, so its id may be reserved or reported already."""
    rebooted_worker_id: str = ""
    """For a reboot, the worker that has the sandbox's current launch."""

    @property
    def ttl(self) -> float:
        return seconds(self.request.ttl) or DEFAULT_TTL

    def query(self) -> Query:
        request, restore = self.request, self.requirements
        query = queries.from_request(request, restore)
        if self.is_handover:
            query = query._replace(
                why_excluded="has the sandbox, or has failed to restore it", allow_retired=True
            )
        if restore and self.rebooted_worker_id:
            query = query._replace(
                runtime=None,
                allow_retired=False,
                architecture=restore.stamp.runtime.attribute(compat.ARCHITECTURE),
                replaces_on=self.rebooted_worker_id,
                why_excluded="has failed to reboot it",
            )
        return query._replace(
            sandbox_class=restore.stamp.runtime.sandbox_class if restore else request.sandbox_class,
            excluded=[*query.excluded, *self.cold_only_worker_ids],
            is_launch=self.is_launch,
            capabilities=self.capabilities,
        )

    def variant_query(self, fleet: Fleet) -> tuple[Query, VariantChoices | None]:
        """Return the query, narrowed to the variants of the request's template if it names one."""
        if not self.request.template_id:
            return self.query(), None
        choices = VariantChoices.of(fleet, fleet.templates.find(self.request.template_id))
        return choices.narrow(self.query()), choices

    def digest(self) -> bytes:
        """Hash the request to recognise retries, ignoring its ttl and the order of its lists."""
        request = self.request
        runtime_id = runtimes.parse(request.runtime).id if request.HasField("runtime") else ""
        query = queries.from_request(request, None)
        fields = (
            *(request.snapshot_id, runtime_id, request.worker_id, request.sandbox_class),
            *(request.allow_cold_start, *query.resources, query.pool),
            *(list(query.labels), sorted({*query.excluded, *self.cold_only_worker_ids})),
            *filter(None, [request.template_id]),
        )
        return hashlib.sha256(ascii(fields).encode()).digest()[:16]


def reserve(
    fleet: Fleet, spec: ReserveSpec, now: float, tie_breaker: float, prefer: str = ""
) -> tuple[Edit, Reservation]:
    """Place a sandbox, on the worker `prefer` if that one fits, or renew its reservation."""
    request, restore = spec.request, spec.requirements
    key = keys.RESERVATIONS + request.sandbox_id
    if (existing := fleet.reservations.get(request.sandbox_id)) and not spec.is_handover:
        return _renew(existing, spec)
    _check_spec(fleet, spec)
    (query, variants), edit = spec.variant_query(fleet), Edit()
    takes_gpus = zone_capacity.takes_capacity(fleet, query.resources)
    if takes_gpus and spec.is_handover:
        query = query._replace(held_zone_ids=zone_capacity.zones_holding(fleet, request.sandbox_id))
    cold_reason = "" if query.is_restore else "the request names no snapshot or runtime"
    if spec.rebooted_worker_id:
        cold_reason = "it reboots"
    if (choice := _choose(fleet, query, tie_breaker, prefer)) is None:
        choice, cold_reason = _fall_back(fleet, query, spec, tie_breaker, prefer)
        history.record(edit, now, _cold_start_event(spec, query, choice[0], cold_reason))
    (worker, runtime_id), snapshot_id = choice, request.snapshot_id
    stamp = restore.stamp if restore and not cold_reason else worker.runtimes[0]
    if variants and not cold_reason:
        variant, runtime_id = variants.choose(fleet.workers.slots[worker.id])
        snapshot_id, stamp = variant.snapshot_id, variant.stamp
    reservation = Reservation(
        sandbox_id=request.sandbox_id,
        worker_id=worker.id,
        address=worker.address,
        runtime_id=runtime_id,
        cold_reason=cold_reason,
        resources=query.resources,
        snapshot_id=snapshot_id,
        request_digest=spec.digest(),
        sandbox_runtime=stamp,
        ttl=spec.ttl,
        create_time=now,
    )
    edit.read(keys.WORKERS + worker.id, keys.REPORTS + worker.id, keys.BLOCKS)
    edit.read(keys.drain(worker_id=worker.id), keys.drain(pool=worker.pool))
    edit.read(keys.mark("sandbox", request.sandbox_id))
    if worker.machine_id:
        edit.read(keys.MACHINES + worker.machine_id)
    if takes_gpus:
        zone_capacity.guard(edit, fleet, worker)
    # Each reservation rewrites one record of its worker, so that concurrent ones conflict.
    edit.put(keys.TURNS + worker.id, b"").put(key, reservation.to_record())
    return edit.lease(key, reservation.ttl), reservation


def release(fleet: Fleet, sandbox_id: str, now: float) -> tuple[Edit, bool]:
    edit = Edit(keys.RESERVATIONS + sandbox_id)
    existing = fleet.reservations.get(sandbox_id)
    # After a loss of the store, only the workers' reports show where a sandbox is.
    for worker_id in [existing.worker_id] if existing else fleet.reporters.get(sandbox_id, ()):
        free_sandbox(edit, fleet, worker_id, sandbox_id)
        clients.keep_revoked(edit, fleet, worker_id, sandbox_id, now, may_enroll=False)
    return edit, existing is not None


def expire(fleet: Fleet, reservation: Reservation) -> Edit:
    """Free an expired reservation. If its sandbox is reported, keep it until that ends."""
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


def _renew(existing: Reservation, spec: ReserveSpec) -> tuple[Edit, Reservation]:
    if existing.request_digest != spec.digest():
        raise AlreadyExists(
            "SANDBOX_ALREADY_RESERVED",
            f'sandbox "{existing.sandbox_id}" is reserved on worker "{existing.worker_id}" by a '
            "different request; release it first, or use another id",
        )
    key = keys.RESERVATIONS + existing.sandbox_id
    edit = Edit(key).lease(key, spec.ttl)
    if spec.ttl != existing.ttl:
        edit.put(key, existing._replace(ttl=spec.ttl).to_record())
    return edit, existing


def _check_spec(fleet: Fleet, spec: ReserveSpec) -> None:
    request, restore = spec.request, spec.requirements
    if (reporters := fleet.reporters.get(request.sandbox_id)) and not spec.is_handover:
        raise AlreadyExists(
            "SANDBOX_RUNNING",
            f'worker "{reporters[0]}" reports sandbox "{request.sandbox_id}" as running; '
            "stop it first, or use another id",
        )
    if request.snapshot_id and not restore:
        raise not_found(request.snapshot_id)
    needed = restore.stamp.runtime.sandbox_class if restore else ""
    if request.template_id and (template := fleet.templates.by_id.get(request.template_id)):
        needed = class_of(template.serving)
    if needed and request.sandbox_class not in ("", needed):
        fault = f"is {request.sandbox_class}, but the runtime to restore is {needed}"
        raise InvalidArgument.of([("sandbox_class", fault)])
    if request.worker_id:
        fleet.worker(request.worker_id)


def _choose(fleet: Fleet, query: Query, tie_breaker: float, prefer: str) -> _Choice | None:
    compatible = selection.compatible_workers(fleet, query)
    slots = selection.find_fitting(fleet, query, compatible)
    if prefer:
        slots = slots & fleet.workers.slots_of([prefer]) or slots
    for slot in selection.rank(fleet, query, slots, 1, tie_breaker):
        runtime_id = compatible.choices[fleet.runtimes.runtime_lists[slot]].decode()
        return fleet.workers.by_slot[slot], runtime_id
    return None


def _fall_back(
    fleet: Fleet, query: Query, spec: ReserveSpec, tie_breaker: float, prefer: str
) -> tuple[_Choice, str]:
    """Return a worker for a cold start and the reason for it, or raise if none is possible."""
    rejected = rejections.explain(fleet, query, selection.compatible_workers(fleet, query))
    verb = "restore" if query.is_restore else "start"
    summary = spec.failure_summary or rejections.summarise(rejected)
    message = f"no worker can {verb} it now: {summary}"
    rejected_cold = []
    if spec.request.allow_cold_start and query.is_restore:
        cold = query._replace(runtime=None, excluded=spec.request.exclude_worker_ids)
        cold = cold._replace(variant_filters=(), allow_retired=False)
        # A launch reads its spec from the snapshot's manifest, so even a cold one needs the files.
        if not query.is_launch:
            cold = cold._replace(holders=(), local_only=False, files=None)
        if choice := _choose(fleet, cold, tie_breaker, prefer):
            return choice, message
        rejected_cold = rejections.explain(fleet, cold, selection.compatible_workers(fleet, cold))
        message += f". Nor can one start it cold: {rejections.summarise(rejected_cold)}"
    if any(cause.reason == pb.REJECTION_REASON_NO_ROOM for cause in rejected + rejected_cold):
        takes_gpus = zone_capacity.takes_capacity(fleet, query.resources)
        error_type = zone_capacity.NoRoomForVirtualGpus if takes_gpus else ResourceExhausted
        raise error_type("NO_ROOM", message, rejected)
    raise FailedPrecondition("NO_COMPATIBLE_WORKER", message, rejected)


def _cold_start_event(spec: ReserveSpec, query: Query, worker: Worker, reason: str) -> pb.Event:
    offered = (named.runtime for named in worker.runtimes)
    mismatch = query.runtime and rejections.closest_mismatch(query.runtime, offered)
    return pb.Event(
        kind=pb.EVENT_KIND_COLD_START,
        worker_id=worker.id,
        pool=worker.pool,
        sandbox_id=spec.request.sandbox_id,
        snapshot_id=spec.request.snapshot_id,
        template_id=spec.request.template_id,
        attributes=[mismatch.attribute] if mismatch and mismatch.attribute else [],
        detail=reason,
    )
