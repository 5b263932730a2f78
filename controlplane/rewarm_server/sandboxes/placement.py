"""Where a sandbox is tried next, given the workers on which it has already failed."""

import shlex
from typing import NamedTuple

from rewarm import v1 as pb
from rewarm._host import protocol
from rewarm._host import v1 as calls
from rewarm._host.locations import Location
from rewarm._rpc import statuses
from rewarm._values.text import shorten
from rewarm._values.times import timestamp
from rewarm.errors import (
    AlreadyExists,
    FailedPrecondition,
    ResourceExhausted,
    RewarmError,
)
from rewarm_server.fleet import keys
from rewarm_server.fleet.state import Fleet
from rewarm_server.sandboxes import ownership, records, specs
from rewarm_server.scheduling import reservations, starts
from rewarm_server.scheduling.selection import Hosting
from rewarm_server.snapshots.entries import Need
from rewarm_server.store.edit import Edit
from rewarm_server.v1.records_pb2 import SandboxRecord
from rewarm_server.workers import reports

MAX_ATTEMPTS = 10
# A start that fails on this many hosts for no clear reason is taken for the request's own fault.
MAX_UNCLEAR_FAILURES = 3


class Origin(NamedTuple):
    """A snapshot to restore."""

    need: Need
    location: Location
    resources: pb.Resources


class Failure(NamedTuple):
    launch: pb.Sandbox
    error: RewarmError

    @property
    def worker_id(self) -> str:
        return self.launch.worker_id

    @property
    def of_restore(self) -> bool:
        """The worker may still start the sandbox cold."""
        return (
            self.launch.start == pb.START_KIND_WARM
            and self.error.reason in protocol.RESTORE_FAILURES
        )


class Placement(NamedTuple):
    sandbox: pb.Sandbox
    runtime_id: str
    is_new: bool
    start: starts.Start | None = None
    """None if an earlier call has made its reservation."""


class Wish(NamedTuple):
    request: pb.CreateSandboxRequest
    origin: Origin | None
    failures: list[Failure]

    def launch(self, placement: Placement, namespace: str) -> calls.LaunchRequest:
        spec, origin = self.request.spec, self.origin
        return calls.LaunchRequest(
            sandbox=placement.sandbox,
            namespace=namespace,
            spec=None if origin else spec,
            egress=spec.egress if origin and spec.HasField("egress") else None,
            location=str(origin.location) if origin else "",
            runtime_id=placement.runtime_id,
            limits_required=bool(spec.resources.cpu_millis or spec.resources.memory_bytes),
        )

    @property
    def is_hopeless(self) -> bool:
        """No other worker is likely to do better than those that have failed."""
        reasons = [each.error.reason for each in self.failures]
        passing = protocol.HOST_REFUSALS | protocol.RESTORE_FAILURES | {"WORKER_UNREACHABLE"}
        return (
            reasons[-1] not in passing | protocol.UNCLEAR_FAILURES
            or sum(each in protocol.UNCLEAR_FAILURES for each in reasons) == MAX_UNCLEAR_FAILURES
            or len(reasons) == MAX_ATTEMPTS
        )

    def blames_worker(self, failure: Failure) -> bool:
        """Say whether a failed restore should lower its worker's rank.

        Damaged files fail on any worker, and so may limits below those that the snapshot had.
        """
        had, given = self.origin.resources if self.origin else None, failure.launch.resources
        is_cramped = had and (
            given.memory_bytes < had.memory_bytes or given.cpu_millis < had.cpu_millis
        )
        return failure.error.reason == "RESTORE_FAILED" and not is_cramped

    def verdict(self) -> RewarmError:
        """The kind of the last failure, and the story of all."""
        return statuses.retold(self.failures[-1].error, self.story())

    def story(self) -> str:
        told = dict.fromkeys(
            f'on worker "{each.worker_id}": {each.error}' for each in reversed(self.failures)
        )
        return "; and ".join(told)


def place(fleet: Fleet, wish: Wish, now: float, chance: float) -> tuple[Edit, Placement]:
    """Reserve a worker and record the sandbox, unless this very request has done so."""
    request, previous = wish.request, wish.failures[-1].launch if wish.failures else None
    if old := fleet.sandboxes.get(request.sandbox_id):
        if previous and records.is_stopped(old, previous):
            raise FailedPrecondition("SANDBOX_NOT_RUNNING", "it was stopped before it started")
        if joined := _join(fleet, old, wish):
            return Edit(keys.SANDBOXES + request.sandbox_id), joined
    order, now = _order(wish), records.next_time(old, now)
    try:
        edit, reservation = reservations.reserve(fleet, order, now, chance)
    except (FailedPrecondition, ResourceExhausted):
        if wish.failures:
            raise wish.verdict() from None
        raise
    sandbox = pb.Sandbox(
        sandbox_id=request.sandbox_id,
        worker_id=reservation.worker_id,
        state=pb.SANDBOX_STATE_STARTING,
        start=pb.START_KIND_COLD if reservation.cold_reason else pb.START_KIND_WARM,
        cold_reason=shorten(reservation.cold_reason, 2048) if wish.origin else "",
        snapshot_id=request.snapshot_id,
        runtime_id=reservation.runs_under.runtime.id,
        resources=reservation.resources.to_proto(),
        source=request.spec.image or request.spec.rootfs,
        command_line=shorten(shlex.join(request.spec.command), 256),
        create_time=timestamp(max(now, reservation.create_time)),
        generation=previous.generation + 1 if previous else 1,
    )
    sandbox.launch_id = fleet.launch_ids.of(sandbox)
    sandbox.uid = previous.uid if previous else sandbox.launch_id
    record = SandboxRecord(
        sandbox=sandbox, request_digest=specs.digest(request), request_id=request.request_id
    )
    start = starts.classify(fleet, order, reservation)
    placement = Placement(sandbox, reservation.runtime_id, is_new=True, start=start)
    return ownership.replace(edit, fleet, old, record), placement


def abandon(fleet: Fleet, placed: pb.Sandbox, why: str, now: float) -> Edit:
    """The launch is known to be dead. Its room goes, unless the id has been placed anew."""
    edit, record = Edit(keys.SANDBOXES + placed.sandbox_id), fleet.sandboxes.get(placed.sandbox_id)
    if record is None or record.sandbox.launch_id != placed.launch_id:
        return edit
    sandbox = record.sandbox
    if sandbox.state == pb.SANDBOX_STATE_STARTING:
        sandbox.state, sandbox.state_reason = pb.SANDBOX_STATE_FAILED, shorten(why, 2048)
        sandbox.end_time.CopyFrom(timestamp(now))
        records.put(edit, record)
    edit.read(keys.RESERVATIONS + sandbox.sandbox_id)
    if records.reservation_of(fleet, sandbox) is not fleet.reservations.get(sandbox.sandbox_id):
        return edit
    return reports.end_sandbox(edit, fleet, sandbox.worker_id, sandbox.sandbox_id)


def _join(fleet: Fleet, old: SandboxRecord, wish: Wish) -> Placement | None:
    request, sandbox = wish.request, old.sandbox
    same = old.request_digest == specs.digest(request)
    if records.is_live(fleet, sandbox):
        if records.is_stopped(old, sandbox):
            raise _taken(sandbox, "and is being stopped; wait for its end")
        if not same:
            raise _taken(sandbox, "from a different request; stop it first")
        held = records.reservation_of(fleet, sandbox)
        return Placement(sandbox, held.runtime_id if held else "", is_new=False)
    ran = sandbox.state not in (pb.SANDBOX_STATE_STARTING, pb.SANDBOX_STATE_FAILED)
    if same and ran and request.request_id and request.request_id == old.request_id:
        return Placement(records.find(fleet, request.sandbox_id), "", is_new=False)
    return None


def _taken(sandbox: pb.Sandbox, advice: str) -> AlreadyExists:
    where = f'sandbox "{sandbox.sandbox_id}" is on worker "{sandbox.worker_id}"'
    return AlreadyExists("SANDBOX_EXISTS", f"{where}, {advice}, or use another id")


def _order(wish: Wish) -> reservations.Order:
    request, origin, failures = wish
    unrestoring = [each.worker_id for each in failures if each.of_restore]
    refusing = [each.worker_id for each in failures if not each.of_restore]
    reserve = pb.ReserveRequest(
        sandbox_id=request.sandbox_id,
        snapshot_id=request.snapshot_id,
        resources=specs.resources_for(request, origin.resources if origin else pb.Resources()),
        pool=request.pool,
        labels=request.labels,
        exclude_worker_ids=[*request.exclude_worker_ids, *refusing],
        worker_id=request.worker_id,
        sandbox_class="" if origin else request.spec.sandbox_class or "gvisor",
        allow_cold_start=request.allow_cold_start,
    )
    hosting = Hosting(specs.capabilities(request.spec))
    if origin is None:
        return reservations.Order(reserve, None, hosting)
    return reservations.Order(reserve, origin.need, hosting, unrestoring, wish.story())
