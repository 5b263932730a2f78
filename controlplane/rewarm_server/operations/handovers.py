"""Runs the steps of a handover: a suspend, a resume, a move or a reboot."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from random import random
from typing import TypeVar

from google.protobuf.message import Message

from rewarm import v1 as pb
from rewarm._host import protocol
from rewarm._host import v1 as calls
from rewarm._rpc import statuses
from rewarm._system import tasks
from rewarm._values.sandboxes import is_suspended
from rewarm.errors import FailedPrecondition, NotFound, ResourceExhausted, RewarmError, Unavailable
from rewarm_server.fleet import keys
from rewarm_server.fleet.state import Fleet
from rewarm_server.operations import placement, suspended
from rewarm_server.operations.context import Namespace
from rewarm_server.sandboxes import intents, records
from rewarm_server.sandboxes.intents import Step
from rewarm_server.scheduling import starts
from rewarm_server.scheduling.starts import Placement, Start
from rewarm_server.snapshots.entries import RestoreRequirements
from rewarm_server.store.edit import Edit
from rewarm_server.v1 import records_pb2 as stored
from rewarm_server.v1.records_pb2 import Intent, SandboxRecord
from rewarm_server.worker_clients import WorkerUnreachable

Response = TypeVar("Response", bound=Message)

_POLL_SECONDS = 0.1
_ENDS_EXECS = stored.INTENT_CAUSE_TIMEOUT, stored.INTENT_CAUSE_TERMINATION


async def begin(
    namespace: Namespace, seen: SandboxRecord, intent: Intent, prefer: str = ""
) -> bool:
    """Store the intent, and reserve its target. Return False if the record differs from `seen`."""
    if intent.kind != intents.SUSPEND:
        try:
            return await _place(namespace, seen, intent, prefer)
        except (FailedPrecondition, ResourceExhausted) as error:
            if intent.kind == intents.RESUME:
                await _refuse_resume(namespace, seen, error)
            raise

    def decide(fleet: Fleet, record: SandboxRecord) -> Edit:
        record.intent.CopyFrom(intent)
        return intents.begin_suspend(fleet, record, namespace.mirror.now())

    return await _edit(namespace, seen, decide)


async def settle(namespace: Namespace, sandbox_id: str) -> None:
    """Finish the sandbox's handover, if it has one. Raise if a step must be tried again later.

    Concurrent callers share the work, which continues if they are cancelled.
    """
    await namespace.launches.share(sandbox_id, partial(_advance, namespace, sandbox_id))


async def thaw(namespace: Namespace, record: SandboxRecord, *, force: bool = False) -> None:
    launch = record.sandbox
    request = calls.ThawRequest(
        launch_id=launch.launch_id, snapshot_id=launch.handover.snapshot_id, force=force
    )
    try:
        await _call(namespace, record, launch, request, calls.ThawResponse)
    except RewarmError as error:
        message = f'the sandbox stays frozen on worker "{launch.worker_id}": {error}'
        raise statuses.with_message(error, message) from None


async def _advance(namespace: Namespace, sandbox_id: str) -> None:
    mirror, previous = namespace.mirror, None
    while record := (await mirror.latest()).sandboxes.get(sandbox_id):
        if record == previous:
            # The step is done, but the worker's report of that has yet to arrive.
            await asyncio.sleep(_POLL_SECONDS)
        if (step := intents.next_step(mirror.view, record)) is None:
            return
        await _STEPS[step](namespace, record)
        previous = record


async def _check_suspension(namespace: Namespace, record: SandboxRecord) -> None:
    await suspended.reindex(namespace, record.sandbox)

    def end_check(_: Fleet, current: SandboxRecord) -> Edit:
        current.needs_check = False
        return records.put(Edit(), current)

    await _edit(namespace, record, end_check)


async def _place_again(namespace: Namespace, record: SandboxRecord) -> None:
    try:
        await _place(namespace, record, record.intent)
    except (FailedPrecondition, NotFound, ResourceExhausted) as error:
        earlier = record.intent.last_error
        await _fail(namespace, record, intents.decode(earlier) if earlier else error)


async def _freeze(namespace: Namespace, record: SandboxRecord) -> None:
    launch, intent = record.sandbox, record.intent
    request = calls.HandOverRequest(
        launch_id=launch.launch_id,
        snapshot_id=intent.snapshot_id,
        is_suspend=intent.kind == intents.SUSPEND,
        is_reboot=intent.kind == intents.REBOOT,
        only_if_idle=intent.cause == stored.INTENT_CAUSE_IDLE,
        end_execs=intent.cause in _ENDS_EXECS,
    )
    try:
        if intent.kind == intents.SUSPEND or await _prepare_target(namespace, record):
            await _call(namespace, record, launch, request, calls.HandOverResponse)
    except RewarmError as error:
        if error.reason == "STORE_UNAVAILABLE":
            raise
        message = f'on worker "{launch.worker_id}": {error}'
        await _fail(namespace, record, statuses.with_message(error, message))


async def _prepare_target(namespace: Namespace, record: SandboxRecord) -> bool:
    """Have a move's target fetch the root file system, and return whether the move can continue.

    This comes before the freeze, so the sandbox is not paused by the download or a broken target.
    """
    launch, target = record.sandbox, record.intent.target
    if target.worker_id == launch.worker_id:
        return True
    store = calls.StoreRootRequest(launch_id=launch.launch_id)
    if (
        stored_root := await _call(namespace, record, launch, store, calls.StoreRootResponse)
    ) is None:
        return False
    fetch = calls.FetchRootRequest(namespace=namespace.name, root=stored_root.root)
    try:
        return await _call(namespace, record, target, fetch, calls.FetchRootResponse) is not None
    except RewarmError as error:
        await _drop_target(namespace, record, error)
        return False


async def _launch(namespace: Namespace, record: SandboxRecord) -> None:
    source, target = record.sandbox, record.intent.target
    is_restore = target.start == pb.START_KIND_WARM
    request = calls.LaunchRequest(
        sandbox=target,
        namespace=namespace.name,
        location=source.handover.location,
        runtime_id=record.intent.target_runtime_id,
        egress=target.egress if target.HasField("egress") else None,
        source_launch_id=source.launch_id,
        force=record.intent.force,
    )
    try:
        await _call(namespace, record, target, request, calls.LaunchResponse)
    except RewarmError as error:
        if error.reason == "STORE_UNAVAILABLE":
            raise
        if (
            await _drop_target(namespace, record, error)
            and error.reason in protocol.RESTORE_FAILURES
            and is_restore
        ):
            demote = error.reason == "RESTORE_FAILED"
            await placement.report_launch(namespace, target, error, demote=demote)
    else:
        if is_restore and target.worker_id in namespace.mirror.view.failures:
            await placement.report_launch(namespace, target, None)


async def _abandon(namespace: Namespace, record: SandboxRecord) -> None:
    await _edit(namespace, record, partial(intents.abandon, now=namespace.mirror.now()))


_STEPS: dict[Step, Callable[[Namespace, SandboxRecord], Awaitable[None]]] = {
    Step.CHECK: _check_suspension,
    Step.PLACE: _place_again,
    Step.FREEZE: _freeze,
    Step.LAUNCH: _launch,
    Step.THAW: thaw,
    Step.ABANDON: _abandon,
}


async def _place(
    namespace: Namespace, seen: SandboxRecord, intent: Intent, prefer: str = ""
) -> bool:
    launch, mirror = seen.sandbox, namespace.mirror
    saved = await _find_requirements(namespace, launch) if is_suspended(launch) else None

    is_reboot = intent.kind == intents.REBOOT
    why_not = intents.why_not_rebootable if is_reboot else intents.why_not_movable

    def decide(fleet: Fleet, contended: str) -> Placement[bool]:
        if (record := _if_unchanged(fleet, seen)) is None:
            return Placement(Edit(keys.SANDBOXES + launch.sandbox_id), "", None, False)
        if not saved and (error := why_not(fleet, record.sandbox)):
            raise error
        record.intent.CopyFrom(intent)
        needs = saved or intents.running_requirements(fleet, record.sandbox)
        if is_reboot and not fleet.runtimes.is_retired(needs.stamp.runtime):
            raise FailedPrecondition("RUNTIME_NOT_RETIRED", "its runtime is not retired")
        edit = intents.place_target(
            fleet, record, needs, mirror.now(), random(), prefer or contended
        )
        worker = fleet.worker(record.intent.target.worker_id)
        return Placement(
            edit, worker.id, Start(worker.pool, starts.REBOOT if is_reboot else starts.FITS), True
        )

    placed = await placement.place(namespace, decide)
    placement.count_start(namespace, placed.start)
    return placed.result


async def _find_requirements(namespace: Namespace, launch: pb.Sandbox) -> RestoreRequirements:
    snapshot_id = launch.handover.snapshot_id
    found = await namespace.catalog.get_requirements([snapshot_id])
    if not found:
        # Either the catalogue has lost the snapshot, or the record is out of date.
        await suspended.reindex(namespace, launch)
        found = await namespace.catalog.get_requirements([snapshot_id])
    if not found:
        raise Unavailable(
            "SNAPSHOT_UNREACHABLE", f'snapshot "{snapshot_id}" is not in the catalogue'
        )
    return found[snapshot_id]


async def _call(
    namespace: Namespace,
    record: SandboxRecord,
    launch: pb.Sandbox,
    request: Message,
    response: type[Response],
) -> Response | None:
    """Call the launch's worker. Raise if it becomes LOST, and return None if the record changes."""
    responses: list[Response] = []

    async def call() -> None:
        async with namespace.worker_clients.for_sandbox(namespace.mirror.view, launch) as client:
            responses.append(await client.call(request, response))

    async def watch() -> None:
        while _if_unchanged(namespace.mirror.view, record):
            await asyncio.sleep(_POLL_SECONDS)
            if (worker := namespace.mirror.view.workers.get(launch.worker_id)) and worker.lost_time:
                raise WorkerUnreachable(worker, "it is LOST")

    await tasks.race(call(), watch())
    return responses[0] if responses else None


async def _drop_target(namespace: Namespace, seen: SandboxRecord, error: RewarmError) -> bool:
    now = namespace.mirror.now()
    return await _edit(namespace, seen, partial(intents.drop_target, error=error, now=now))


async def _refuse_resume(namespace: Namespace, seen: SandboxRecord, error: RewarmError) -> None:
    now = namespace.mirror.now()
    await _edit(namespace, seen, partial(intents.refuse_resume, error=error, now=now))


async def _fail(namespace: Namespace, seen: SandboxRecord, error: RewarmError) -> None:
    await _edit(namespace, seen, partial(intents.fail, error=error, now=namespace.mirror.now()))


async def _edit(
    namespace: Namespace, seen: SandboxRecord, decide: Callable[[Fleet, SandboxRecord], Edit]
) -> bool:
    """Commit a decision about the record, unless its handover has moved on since it was `seen`."""

    def decide_if_unchanged(fleet: Fleet) -> tuple[Edit, bool]:
        if record := _if_unchanged(fleet, seen):
            return decide(fleet, record), True
        return Edit(keys.SANDBOXES + seen.sandbox.sandbox_id), False

    return await namespace.mirror.transact(decide_if_unchanged)


def _if_unchanged(fleet: Fleet, seen: SandboxRecord) -> SandboxRecord | None:
    record = fleet.sandboxes.get(seen.sandbox.sandbox_id)
    return record if record and intents.progress(record) == intents.progress(seen) else None
