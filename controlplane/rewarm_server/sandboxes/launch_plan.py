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
from rewarm_server.scheduling.selection import LaunchRequirements
from rewarm_server.scheduling.starts import Placement
from rewarm_server.snapshots.entries import RestoreRequirements
from rewarm_server.store.edit import Edit
from rewarm_server.v1.records_pb2 import SandboxRecord

MAX_ATTEMPTS = 10
# A start that fails on this many hosts for no clear reason is taken for the request's own fault.
MAX_UNCLEAR_FAILURES = 3


class RestoreSource(NamedTuple):
    """A snapshot to restore."""

    need: RestoreRequirements
    location: Location
    resources: pb.Resources


class LaunchFailure(NamedTuple):
    launch: pb.Sandbox
    error: RewarmError

    @property
    def worker_id(self) -> str:
        return self.launch.worker_id

    @property
    def is_restore_failure(self) -> bool:
        """The worker may still start the sandbox cold."""
        return (
            self.launch.start == pb.START_KIND_WARM
            and self.error.reason in protocol.RESTORE_FAILURES
        )


class Launch(NamedTuple):
    """A sandbox that has been placed, and the worker's runtime that is to run it."""

    sandbox: pb.Sandbox
    runtime_id: str
    is_new: bool
    """False if an earlier call has placed it."""


class LaunchPlan(NamedTuple):
    request: pb.CreateSandboxRequest
    source: RestoreSource | None
    failures: list[LaunchFailure]

    def worker_request(self, launch: Launch, namespace: str) -> calls.LaunchRequest:
        spec, source = self.request.spec, self.source
        return calls.LaunchRequest(
            sandbox=launch.sandbox,
            namespace=namespace,
            spec=None if source else spec,
            egress=spec.egress if source and spec.HasField("egress") else None,
            location=str(source.location) if source else "",
            runtime_id=launch.runtime_id,
            limits_required=bool(spec.resources.cpu_millis or spec.resources.memory_bytes),
        )

    @property
    def should_give_up(self) -> bool:
        """No other worker is likely to do better than those that have failed."""
        reasons = [each.error.reason for each in self.failures]
        passing = protocol.HOST_REFUSALS | protocol.RESTORE_FAILURES | {"WORKER_UNREACHABLE"}
        return (
            reasons[-1] not in passing | protocol.UNCLEAR_FAILURES
            or sum(each in protocol.UNCLEAR_FAILURES for each in reasons) == MAX_UNCLEAR_FAILURES
            or len(reasons) == MAX_ATTEMPTS
        )

    def blames_worker(self, failure: LaunchFailure) -> bool:
        """Say whether a failed restore should lower its worker's rank.

        Damaged files fail on any worker, and so may limits below those that the snapshot had.
        """
        had, given = self.source.resources if self.source else None, failure.launch.resources
        is_cramped = had and (
            given.memory_bytes < had.memory_bytes or given.cpu_millis < had.cpu_millis
        )
        return failure.error.reason == "RESTORE_FAILED" and not is_cramped

    def final_error(self) -> RewarmError:
        """The kind of the last failure, and the story of all."""
        return statuses.retold(self.failures[-1].error, self.describe_failures())

    def describe_failures(self) -> str:
        told = dict.fromkeys(
            f'on worker "{each.worker_id}": {each.error}' for each in reversed(self.failures)
        )
        return "; and ".join(told)


def place(
    fleet: Fleet, plan: LaunchPlan, now: float, chance: float, prefer: str = ""
) -> Placement[Launch]:
    """Reserve a worker and record the sandbox, unless this very request has done so."""
    request, previous = plan.request, plan.failures[-1].launch if plan.failures else None
    if old := fleet.sandboxes.get(request.sandbox_id):
        if previous and records.is_stopped(old, previous):
            raise FailedPrecondition("SANDBOX_NOT_RUNNING", "it was stopped before it started")
        if joined := _join(fleet, old, plan):
            edit = Edit(keys.SANDBOXES + request.sandbox_id)
            return Placement(edit, joined.sandbox.worker_id, None, joined)
    order, now = _reserve_spec(plan), records.next_time(old, now)
    try:
        edit, reservation = reservations.reserve(fleet, order, now, chance, prefer)
    except (FailedPrecondition, ResourceExhausted):
        if plan.failures:
            raise plan.final_error() from None
        raise
    sandbox = pb.Sandbox(
        sandbox_id=request.sandbox_id,
        worker_id=reservation.worker_id,
        state=pb.SANDBOX_STATE_STARTING,
        start=pb.START_KIND_COLD if reservation.cold_reason else pb.START_KIND_WARM,
        cold_reason=shorten(reservation.cold_reason, 2048) if plan.source else "",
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
    launch = Launch(sandbox, reservation.runtime_id, is_new=True)
    return Placement(ownership.replace(edit, fleet, old, record), sandbox.worker_id, start, launch)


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
    return reservations.free_sandbox(edit, fleet, sandbox.worker_id, sandbox.sandbox_id)


def _join(fleet: Fleet, old: SandboxRecord, plan: LaunchPlan) -> Launch | None:
    request, sandbox = plan.request, old.sandbox
    same = old.request_digest == specs.digest(request)
    if records.is_live(fleet, sandbox):
        if records.is_stopped(old, sandbox):
            raise _taken(sandbox, "and is being stopped; wait for its end")
        if not same:
            raise _taken(sandbox, "from a different request; stop it first")
        held = records.reservation_of(fleet, sandbox)
        return Launch(sandbox, held.runtime_id if held else "", is_new=False)
    ran = sandbox.state not in (pb.SANDBOX_STATE_STARTING, pb.SANDBOX_STATE_FAILED)
    if same and ran and request.request_id and request.request_id == old.request_id:
        return Launch(records.find(fleet, request.sandbox_id), "", is_new=False)
    return None


def _taken(sandbox: pb.Sandbox, advice: str) -> AlreadyExists:
    where = f'sandbox "{sandbox.sandbox_id}" is on worker "{sandbox.worker_id}"'
    return AlreadyExists("SANDBOX_EXISTS", f"{where}, {advice}, or use another id")


def _reserve_spec(plan: LaunchPlan) -> reservations.ReserveSpec:
    request, source, failures = plan
    unrestoring = [each.worker_id for each in failures if each.is_restore_failure]
    refusing = [each.worker_id for each in failures if not each.is_restore_failure]
    reserve = pb.ReserveRequest(
        sandbox_id=request.sandbox_id,
        snapshot_id=request.snapshot_id,
        resources=specs.resources_for(request, source.resources if source else pb.Resources()),
        pool=request.pool,
        labels=request.labels,
        exclude_worker_ids=[*request.exclude_worker_ids, *refusing],
        worker_id=request.worker_id,
        sandbox_class="" if source else request.spec.sandbox_class or "gvisor",
        allow_cold_start=request.allow_cold_start,
    )
    hosting = LaunchRequirements(specs.capabilities(request.spec))
    if source is None:
        return reservations.ReserveSpec(reserve, None, hosting)
    return reservations.ReserveSpec(
        reserve, source.need, hosting, unrestoring, plan.describe_failures()
    )
