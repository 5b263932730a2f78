"""Launches a sandbox: reserves a worker, calls it, and tries another worker after a failure."""

from random import random

from rewarm import v1 as pb
from rewarm._host import v1 as calls
from rewarm._host.locations import Location
from rewarm._values.sandboxes import has_ended, is_suspended
from rewarm._values.times import seconds
from rewarm.errors import AlreadyExists, FailedPrecondition, NotFound, RewarmError, Unavailable
from rewarm_server.operations import placement, templates
from rewarm_server.operations.context import Namespace
from rewarm_server.sandboxes import launch_plan, records
from rewarm_server.sandboxes.launch_plan import Launch, LaunchFailure, LaunchPlan, RestoreSource
from rewarm_server.snapshots.entries import not_found
from rewarm_server.worker_clients import WorkerUnreachable


async def launch_sandbox(
    namespace: Namespace, request: pb.CreateSandboxRequest, build: pb.Template | None = None
) -> pb.CreateSandboxResponse:
    """Start or restore a sandbox, and return it once it runs.

    The launch continues if the caller is cancelled. Otherwise a placed sandbox would hold
    capacity and never start. With `build`, this is that template's build or trial sandbox.
    """
    return await namespace.launches.run(_launch(namespace, request, build))


async def _launch(
    namespace: Namespace, request: pb.CreateSandboxRequest, build: pb.Template | None
) -> pb.CreateSandboxResponse:
    mirror = namespace.mirror
    await mirror.recent()
    try:
        source = await _find_source(namespace, request.snapshot_id) if request.snapshot_id else None
    except NotFound:
        if sandbox := launch_plan.find_restored(await mirror.latest(), request):
            created = launch_plan.is_retry(mirror.view, request)
            return pb.CreateSandboxResponse(sandbox=sandbox, created=created)
        raise
    plan = LaunchPlan(request, source, [], build)
    while True:
        placed = await placement.place(
            namespace,
            lambda fleet, prefer: launch_plan.place(fleet, plan, mirror.now(), random(), prefer),
        )
        launch = placed.result
        created = launch.is_new or launch_plan.is_retry(mirror.view, request)
        # A sandbox that has been suspended since an identical request is not started again.
        is_resting = is_suspended(launch.sandbox) or launch.is_resuming
        if has_ended(launch.sandbox) or is_resting:
            return pb.CreateSandboxResponse(sandbox=launch.sandbox, created=created)
        outcome = await _call_worker(namespace, plan, launch)
        is_new_restore = launch.is_new and launch.sandbox.start == pb.START_KIND_WARM
        if isinstance(outcome, pb.Sandbox):
            placement.count_start(namespace, placed.start)
            # A success only clears the worker's failures, so most starts need no write.
            if is_new_restore and launch.sandbox.worker_id in mirror.view.failures:
                await placement.report_launch(namespace, launch.sandbox, None)
            return pb.CreateSandboxResponse(sandbox=outcome, created=created)
        if is_new_restore and outcome.is_restore_failure:
            demote = plan.is_workers_fault(outcome)
            await placement.report_launch(namespace, launch.sandbox, outcome.error, demote=demote)
        if request.template_id and outcome.error.reason == "SNAPSHOT_DAMAGED":
            ids = launch.sandbox.snapshot_id, launch.sandbox.worker_id
            await templates.record_damage(namespace, *ids, str(outcome.error))
        await _abandon(namespace, outcome)
        plan.failures.append(outcome)
        is_outage = records.has_hit_thunder_outage(mirror.view, outcome.launch, outcome.error)
        if is_outage or plan.should_give_up:
            raise plan.final_error()


async def _find_source(namespace: Namespace, snapshot_id: str) -> RestoreSource:
    entry, requirements = await namespace.catalog.lookup(snapshot_id)
    if not (entry and requirements):
        raise not_found(snapshot_id)
    snapshot = entry.record.snapshot
    if location := Location.parse_for(snapshot.location, namespace.name, snapshot_id):
        return RestoreSource(requirements, location, snapshot.resources)
    raise FailedPrecondition(
        "SNAPSHOT_HAS_NO_FILES",
        f'snapshot "{snapshot_id}" was not taken by CheckpointSandbox, so no worker has its '
        "manifest; use Reserve, and restore it yourself",
    )


async def _call_worker(
    namespace: Namespace, plan: LaunchPlan, launch: Launch
) -> pb.Sandbox | LaunchFailure:
    """Send the launch to its worker. Raise if it may have started: a retry could run it twice."""
    sandbox = launch.sandbox
    was_sent = not launch.is_new
    try:
        worker = namespace.mirror.view.worker(sandbox.worker_id)
        async with namespace.worker_clients.connect(worker) as client:
            was_sent = True
            request = plan.worker_request(launch, namespace.name)
            started = (await client.call(request, calls.LaunchResponse)).sandbox
            records.keep_assigned_fields(started, sandbox)
            return started
    except RewarmError as error:
        if isinstance(error, AlreadyExists) and not launch.is_new:
            raise
        if was_sent and isinstance(error, WorkerUnreachable):
            message = f"{error} The sandbox may still start; GetSandbox will show it"
            raise Unavailable(error.reason, message) from None
        if error.reason == "STORE_UNAVAILABLE":
            raise
        has_timed_out = 0 < seconds(sandbox.timeout_time) <= namespace.mirror.now()
        if has_timed_out and error.reason == "SANDBOX_NOT_RUNNING":
            message = "lifecycle.timeout passed before the sandbox started; give it a longer one"
            return LaunchFailure(sandbox, FailedPrecondition(error.reason, message))
        return LaunchFailure(sandbox, error)


async def _abandon(namespace: Namespace, failure: LaunchFailure) -> None:
    mirror, reason = namespace.mirror, str(failure.error)
    await mirror.write(
        lambda fleet: launch_plan.abandon(fleet, failure.launch, reason, mirror.now())
    )
