"""CreateSandbox: reserve a worker, call it, and after a failure try the next."""

from random import random

from rewarm import v1 as pb
from rewarm._host import v1 as calls
from rewarm._host.locations import Location
from rewarm._values.sandboxes import has_ended
from rewarm.errors import AlreadyExists, FailedPrecondition, RewarmError, Unavailable
from rewarm_server import metrics
from rewarm_server.rpc.call import Call
from rewarm_server.sandboxes import placement
from rewarm_server.sandboxes.hosts import Unreachable
from rewarm_server.sandboxes.placement import Failure, Origin, Placement, Wish
from rewarm_server.scheduling.service import note_outcome
from rewarm_server.snapshots.entries import not_found


async def launch(request: pb.CreateSandboxRequest, call: Call) -> pb.Sandbox:
    mirror = call.mirror
    if request.spec.sandbox_class == "microvm":
        raise _does_not_run()
    await mirror.latest()
    wish = Wish(request, await _origin(request.snapshot_id, call), [])
    while True:
        placed = await mirror.transact(
            lambda fleet: placement.place(fleet, wish, mirror.now(), random())
        )
        outcome = placed.sandbox if has_ended(placed.sandbox) else await _try(wish, placed, call)
        if isinstance(outcome, pb.Sandbox):
            if placed.start:
                metrics.count_start(call.namespace.name, placed.start)
            await _note_restore(wish, placed, None, call)
            return outcome
        if outcome.of_restore:
            await _note_restore(wish, placed, outcome, call)
        await _abandon(placed, outcome, call)
        wish.failures.append(outcome)
        if wish.is_hopeless:
            raise wish.verdict()


async def _origin(snapshot_id: str, call: Call) -> Origin | None:
    if not snapshot_id:
        return None
    catalog = call.namespace.catalog
    stored = await catalog.entries([snapshot_id])
    if (need := (await catalog.needs_of(stored)).get(snapshot_id)) is None:
        raise not_found(snapshot_id)
    if need.stamp.runtime.sandbox_class == "microvm":
        raise _does_not_run()
    snapshot = stored[snapshot_id].record.snapshot
    if location := Location.of(snapshot.location, call.namespace.name, snapshot_id):
        return Origin(need, location, snapshot.resources)
    raise FailedPrecondition(
        "SNAPSHOT_HAS_NO_FILES",
        f'snapshot "{snapshot_id}" was not taken by CheckpointSandbox, so no worker has its '
        "manifest; use Reserve, and restore it your own way",
    )


async def _try(wish: Wish, placed: Placement, call: Call) -> pb.Sandbox | Failure:
    """Raises if the launch may be under way, since a second one would then be a duplicate."""
    sandbox, was_sent = placed.sandbox, not placed.is_new
    try:
        async with call.namespace.hosts.reach(call.mirror.view.worker(sandbox.worker_id)) as host:
            was_sent = True
            request = wish.launch(placed, call.namespace.name)
            started = (await host.call(request, calls.LaunchResponse)).sandbox
            started.uid, started.generation = sandbox.uid, sandbox.generation
            return started
    except RewarmError as error:
        if isinstance(error, AlreadyExists) and not placed.is_new:
            raise
        if was_sent and isinstance(error, Unreachable):
            message = f"{error} The sandbox may still start; GetSandbox will show it"
            raise Unavailable(error.reason, message) from None
        if error.reason == "STORE_UNAVAILABLE":
            raise
        return Failure(sandbox, error)


async def _abandon(placed: Placement, failure: Failure, call: Call) -> None:
    why, mirror = str(failure.error), call.mirror
    await mirror.transact(
        lambda fleet: (placement.abandon(fleet, placed.sandbox, why, mirror.now()), None)
    )


async def _note_restore(wish: Wish, placed: Placement, failure: Failure | None, call: Call) -> None:
    sandbox = placed.sandbox
    if sandbox.start != pb.START_KIND_WARM or not placed.is_new:
        return
    report = pb.ReportRestoreRequest(
        sandbox_id=sandbox.sandbox_id,
        worker_id=sandbox.worker_id,
        outcome=pb.RESTORE_OUTCOME_FAILED if failure else pb.RESTORE_OUTCOME_SUCCEEDED,
        detail=str(failure.error) if failure else "",
    )
    is_blamed = failure is not None and wish.blames_worker(failure)
    await note_outcome(report, call, sandbox.snapshot_id, blames_worker=is_blamed)


def _does_not_run() -> FailedPrecondition:
    return FailedPrecondition(
        "CLASS_DOES_NOT_RUN",
        "the class microvm registers and matches only; use Reserve, and run it your own way",
    )
