"""Decides where to launch a sandbox next, given the workers on which it has already failed."""

import shlex
from typing import NamedTuple

from rewarm import v1 as pb
from rewarm._host import protocol
from rewarm._host import v1 as calls
from rewarm._host.locations import Location
from rewarm._rpc import statuses
from rewarm._values.sandboxes import DEFAULT_CLASS, is_suspended
from rewarm._values.text import shorten
from rewarm._values.times import timestamp
from rewarm.errors import AlreadyExists, FailedPrecondition, ResourceExhausted, RewarmError
from rewarm_server.fleet import keys
from rewarm_server.fleet.state import Fleet
from rewarm_server.fleet.templates import Template, resources_of
from rewarm_server.sandboxes import lifecycles, ownership, records, specs, standby_claims
from rewarm_server.scheduling import reservations, starts
from rewarm_server.scheduling.starts import Placement
from rewarm_server.snapshots.entries import RestoreRequirements
from rewarm_server.store.edit import Edit
from rewarm_server.v1.records_pb2 import SandboxRecord

MAX_ATTEMPTS = 10
# After this many failures without a clear cause, the request itself is assumed to be at fault.
MAX_UNCLEAR_FAILURES = 3


class RestoreSource(NamedTuple):
    requirements: RestoreRequirements
    location: Location
    resources: pb.Resources


class LaunchFailure(NamedTuple):
    launch: pb.Sandbox
    error: RewarmError

    @property
    def is_restore_failure(self) -> bool:
        """Return whether only the restore failed, so the worker may still start it cold."""
        is_warm = self.launch.start == pb.START_KIND_WARM
        return is_warm and self.error.reason in protocol.RESTORE_FAILURES


class Launch(NamedTuple):
    """A sandbox that has been placed, and the worker's runtime that is to run it."""

    sandbox: pb.Sandbox
    runtime_id: str
    is_new: bool
    """This is False if an earlier call placed the sandbox."""
    template: Template | None = None
    """The request's template, unless the sandbox's version no longer serves."""

    @property
    def is_resuming(self) -> bool:
        return records.is_unstarted_target(self.sandbox)


class LaunchPlan(NamedTuple):
    request: pb.CreateSandboxRequest
    source: RestoreSource | None
    failures: list[LaunchFailure]
    build: pb.Template | None = None
    """For a build's sandbox or its trial, the version of the template."""

    def worker_request(self, launch: Launch, namespace: str) -> calls.LaunchRequest:
        spec, source, template = self.request.spec, self.source, launch.template
        inherits = source or self.request.template_id
        request = calls.LaunchRequest(
            sandbox=launch.sandbox,
            namespace=namespace,
            spec=None if inherits else spec,
            egress=spec.egress if inherits and spec.HasField("egress") else None,
            env=spec.env if inherits else None,
            on_restore=spec.on_restore if inherits else None,
            location=str(source.location) if source else "",
            runtime_id=launch.runtime_id,
            limits_required=_has_limits(spec),
        )
        version = self.build
        if template:
            request.limits_required |= _has_limits(template.serving.spec)
            locations = {variant.snapshot_id: variant.location for variant in template.variants}
            request.location = locations.get(launch.sandbox.snapshot_id, "")
            if launch.sandbox.start == pb.START_KIND_COLD:
                request.spec.CopyFrom((version := template.serving).spec)
        if version:
            request.template.CopyFrom(version)
        return request

    @property
    def should_give_up(self) -> bool:
        """Return whether to stop trying, since another worker is unlikely to succeed."""
        reasons = [failure.error.reason for failure in self.failures]
        unclear = sum(reason in protocol.AMBIGUOUS_FAILURES for reason in reasons)
        retryable = protocol.HOST_REFUSALS | protocol.RESTORE_FAILURES | {"WORKER_UNREACHABLE"}
        return (
            reasons[-1] not in retryable | protocol.AMBIGUOUS_FAILURES
            or unclear == MAX_UNCLEAR_FAILURES
            or len(reasons) == MAX_ATTEMPTS
        )

    def is_workers_fault(self, failure: LaunchFailure) -> bool:
        """Return whether a failed restore should lower its worker's rank.

        Damaged files fail on any worker, and so may limits below the snapshot's original ones.
        """
        limits = failure.launch.resources
        original = self.source.resources if self.source else limits
        if self.request.template_id and _has_limits(self.request.spec):
            return False
        return (
            failure.error.reason == "RESTORE_FAILED"
            and limits.memory_bytes >= original.memory_bytes
            and limits.cpu_millis >= original.cpu_millis
        )

    def final_error(self) -> RewarmError:
        """Return an error of the last failure's type, whose message describes every failure."""
        return statuses.with_message(self.failures[-1].error, self.describe_failures())

    def describe_failures(self) -> str:
        parts = [f'on worker "{launch.worker_id}": {error}' for launch, error in self.failures]
        return "; and ".join(dict.fromkeys(reversed(parts)))


def place(
    fleet: Fleet, plan: LaunchPlan, now: float, tie_breaker: float, prefer: str = ""
) -> Placement[Launch]:
    """Reserve a worker and record the sandbox, unless an identical request already has."""
    request = plan.request
    previous = plan.failures[-1].launch if plan.failures else None
    if old := fleet.sandboxes.get(request.sandbox_id):
        if previous and records.is_stopped(old, previous):
            raise FailedPrecondition("SANDBOX_NOT_RUNNING", "it was stopped before it started")
        if existing := _find_existing(fleet, old, request):
            # Whether that launch is still live depends on its reservation and its worker's report.
            worker_id = existing.sandbox.worker_id
            edit = Edit(keys.SANDBOXES + request.sandbox_id, keys.RESERVATIONS + request.sandbox_id)
            template = fleet.templates.by_id.get(request.template_id)
            if template and template.serving.version == existing.sandbox.template_version:
                existing = existing._replace(template=template)
            return Placement(edit.read(keys.REPORTS + worker_id), worker_id, None, existing)
    template = fleet.templates.find(request.template_id) if request.template_id else None
    spec, now = _reserve_spec(fleet, plan, template), records.next_time(old, now)
    shown, inherits = template.serving.spec if template else request.spec, plan.source or template
    if template:
        prefer = standby_claims.choose_worker(fleet, template, spec, tie_breaker, prefer)
    try:
        edit, reservation = reservations.reserve(fleet, spec, now, tie_breaker, prefer)
    except (FailedPrecondition, ResourceExhausted):
        if plan.failures:
            raise plan.final_error() from None
        raise
    sandbox = pb.Sandbox(
        sandbox_id=request.sandbox_id,
        worker_id=reservation.worker_id,
        state=pb.SANDBOX_STATE_STARTING,
        start=pb.START_KIND_COLD if reservation.cold_reason else pb.START_KIND_WARM,
        cold_reason=shorten(reservation.cold_reason, 2048) if inherits else "",
        snapshot_id=reservation.snapshot_id,
        template_id=request.template_id,
        template_version=template.serving.version if template else 0,
        runtime_id=reservation.sandbox_runtime.runtime.id,
        resources=reservation.resources.to_proto(),
        source=shown.image or shown.rootfs,
        command_line=shorten(shlex.join(shown.command), 256),
        create_time=timestamp(max(now, reservation.create_time)),
        metadata=request.metadata,
        generation=previous.generation + 1 if previous else 1,
        constraints=pb.Constraints(
            pool=request.pool or (template.pool if template else ""), labels=request.labels
        ),
    )
    lifecycles.set_lifecycle(sandbox, request.lifecycle, now)
    sandbox.launch_id = fleet.launch_ids.sign(sandbox)
    sandbox.uid = previous.uid if previous else sandbox.launch_id
    if template:
        standby_claims.count_claim(edit, fleet, template, sandbox)
    record = SandboxRecord(
        sandbox=sandbox, request_digest=specs.digest(request), request_id=request.request_id
    )
    start = None if plan.build else starts.classify(fleet, spec, reservation)
    launch = Launch(sandbox, reservation.runtime_id, is_new=True, template=template)
    return Placement(
        ownership.replace(edit, fleet, old, record, now), sandbox.worker_id, start, launch
    )


def abandon(fleet: Fleet, placed: pb.Sandbox, reason: str, now: float) -> Edit:
    """Mark a dead launch as failed and free its capacity, unless the id has a newer launch."""
    edit, record = Edit(keys.SANDBOXES + placed.sandbox_id), fleet.sandboxes.get(placed.sandbox_id)
    if placed.resumed_snapshot_id and records.reservation_of(fleet, placed):
        return reservations.free_sandbox(edit, fleet, placed.worker_id, placed.sandbox_id)
    if record is None or record.sandbox.launch_id != placed.launch_id:
        return edit
    sandbox = record.sandbox
    if sandbox.state == pb.SANDBOX_STATE_STARTING:
        sandbox.state, sandbox.state_reason = pb.SANDBOX_STATE_FAILED, shorten(reason, 2048)
        sandbox.end_time.CopyFrom(timestamp(now))
        records.put(edit, record)
    edit.read(keys.RESERVATIONS + sandbox.sandbox_id)
    if records.reservation_of(fleet, sandbox) is not fleet.reservations.get(sandbox.sandbox_id):
        return edit
    return reservations.free_sandbox(edit, fleet, sandbox.worker_id, sandbox.sandbox_id)


def is_retry(fleet: Fleet, request: pb.CreateSandboxRequest) -> bool:
    """Return whether the sandbox with this id came from an earlier attempt of the same call."""
    record = fleet.sandboxes.get(request.sandbox_id)
    return bool(record and request.request_id and request.request_id == record.request_id)


def find_restored(fleet: Fleet, request: pb.CreateSandboxRequest) -> pb.Sandbox | None:
    """Return the sandbox that an identical request has restored, which may outlive its snapshot."""
    old = fleet.sandboxes.get(request.sandbox_id)
    if old is None or old.request_digest != specs.digest(request):
        return None
    launch = _find_existing(fleet, old, request)
    if launch is None or launch.sandbox.state == pb.SANDBOX_STATE_STARTING:
        return None
    # Only a worker can compare an env, so a request with one must be a retry.
    return launch.sandbox if is_retry(fleet, request) or not request.spec.env else None


def _find_existing(
    fleet: Fleet, old: SandboxRecord, request: pb.CreateSandboxRequest
) -> Launch | None:
    sandbox = old.sandbox
    is_same_request = old.request_digest == specs.digest(request)
    is_same_call = is_same_request and is_retry(fleet, request)
    if is_suspended(sandbox) or old.needs_check:
        # Only a worker can compare an env, so a request with one must be a retry.
        if is_same_call or (is_same_request and not request.spec.env):
            return Launch(records.find(fleet, request.sandbox_id), "", is_new=False)
        message = f'sandbox "{sandbox.sandbox_id}" is suspended; stop it first, or use another id'
        raise AlreadyExists("SANDBOX_EXISTS", message)
    if records.is_live(fleet, sandbox):
        if records.is_stopped(old, sandbox):
            raise _exists_error(sandbox, "and is being stopped; wait for its end")
        if not is_same_request:
            raise _exists_error(sandbox, "from a different request; stop it first")
        reservation = records.reservation_of(fleet, sandbox)
        return Launch(sandbox, reservation.runtime_id if reservation else "", is_new=False)
    if is_same_call and records.has_run(sandbox):
        return Launch(records.find(fleet, request.sandbox_id), "", is_new=False)
    return None


def _exists_error(sandbox: pb.Sandbox, advice: str) -> AlreadyExists:
    where = f'sandbox "{sandbox.sandbox_id}" is on worker "{sandbox.worker_id}"'
    return AlreadyExists("SANDBOX_EXISTS", f"{where}, {advice}, or use another id")


def _has_limits(spec: pb.SandboxSpec) -> bool:
    return bool(spec.resources.cpu_millis or spec.resources.memory_bytes)


def _inherit_resources(fleet: Fleet, plan: LaunchPlan, template: Template | None) -> pb.Resources:
    """Return the template's or the snapshot's resources. A variant was built without its GPUs."""
    if template:
        return template.resources.to_proto()
    snapshot_id = plan.request.snapshot_id
    saved = plan.source.resources if plan.source else pb.Resources()
    if plan.build or saved.gpu_count or not saved.gpu_virtualized:
        return saved
    if owner := fleet.templates.by_id.get(fleet.templates.owners.get(snapshot_id, "")):
        number = next(it.version for it in owner.variants if it.snapshot_id == snapshot_id)
        for version in owner.versions:
            if version.version == number:
                return resources_of(version).to_proto()
    message = f'snapshot "{snapshot_id}" is a former variant of a template with virtual GPUs'
    raise FailedPrecondition("NO_VIRTUAL_GPUS", f"{message}, and has none; start from the template")


def _reserve_spec(
    fleet: Fleet, plan: LaunchPlan, template: Template | None
) -> reservations.ReserveSpec:
    request, source, failures, _ = plan
    inherited = _inherit_resources(fleet, plan, template)
    excluded = [failure.launch.worker_id for failure in failures if not failure.is_restore_failure]
    cold_only = [failure.launch.worker_id for failure in failures if failure.is_restore_failure]
    reserve = pb.ReserveRequest(
        sandbox_id=request.sandbox_id,
        snapshot_id=request.snapshot_id,
        template_id=request.template_id,
        resources=specs.resources_for(request, inherited),
        pool=request.pool,
        labels=request.labels,
        exclude_worker_ids=[*request.exclude_worker_ids, *excluded],
        worker_id=request.worker_id,
        sandbox_class="" if source or template else request.spec.sandbox_class or DEFAULT_CLASS,
        allow_cold_start=request.allow_cold_start,
    )
    return reservations.ReserveSpec(
        reserve,
        source.requirements if source else None,
        is_launch=True,
        capabilities=specs.capabilities(request),
        cold_only_worker_ids=cold_only,
        failure_summary=plan.describe_failures() if source or template else "",
    )
