"""Builds a template's variant with two ordinary sandboxes.

The first runs the setup and is checkpointed. The second, the trial, checks that the snapshot
restores. Their ids derive from the variant's, and each step is safe to repeat. So a new leader
continues a build where the last one stopped.
"""

import asyncio
import contextlib

from rewarm import v1 as pb
from rewarm._host import protocol
from rewarm._system import tasks
from rewarm._values.sandboxes import has_ended
from rewarm._values.text import format_enum
from rewarm.errors import AlreadyExists, FailedPrecondition, NotFound, RewarmError
from rewarm_server.fleet import keys
from rewarm_server.fleet.state import Fleet
from rewarm_server.operations import launch, logs, snapshots, stop, templates
from rewarm_server.operations.context import Namespace
from rewarm_server.sandboxes import records
from rewarm_server.store.edit import Edit
from rewarm_server.templates import builds, versions
from rewarm_server.worker_clients import WorkerUnreachable

_POLL_SECONDS, _EXIT_SECONDS, _LOG_SECONDS = 0.25, 2, 10


async def build(namespace: Namespace, snapshot_id: str) -> None:
    """Build a variant that is in the state BUILDING, and record the outcome."""
    mirror = namespace.mirror
    try:
        await tasks.race(_build_and_try(namespace, snapshot_id), _watch(namespace, snapshot_id))
        snapshot = await snapshots.get(namespace, snapshot_id)
    except RewarmError as error:
        if error.reason == "STORE_UNAVAILABLE":
            raise
        failure, output = error, await _read_output(namespace, snapshot_id)
        await mirror.write(
            lambda fleet: builds.fail(fleet, snapshot_id, failure, output, mirror.now())
        )
    else:
        await mirror.write(lambda fleet: builds.succeed(fleet, snapshot, mirror.now()))


async def clean_up(namespace: Namespace, snapshot_id: str) -> None:
    """Stop a finished or dropped build's sandboxes, and delete its snapshot unless it is READY."""
    mirror, key = namespace.mirror, keys.UNUSED + snapshot_id
    due = (await mirror.latest()).templates.unused.get(snapshot_id)
    if not _is_building(namespace, snapshot_id):
        await _stop_sandboxes(namespace, snapshot_id)
    if snapshot_id not in mirror.view.templates.owners:
        await snapshots.delete(namespace, snapshot_id)

    def forget(fleet: Fleet) -> Edit:
        is_rescheduled = fleet.templates.unused.get(snapshot_id) != due
        return Edit(key) if is_rescheduled else Edit().delete(key)

    await mirror.write(forget)


async def _build_and_try(namespace: Namespace, snapshot_id: str) -> None:
    if not await namespace.catalog.get_requirements([snapshot_id]):
        await _pin_image(namespace, snapshot_id)
        version, variant = _find(namespace, snapshot_id)
        request = builds.build_request(version, variant)
        build = await launch.launch_sandbox(namespace, request, version)
        await _checkpoint(namespace, build.sandbox)
    version, _ = _find(namespace, snapshot_id)
    request = builds.trial_request(version, snapshot_id)
    try:
        trial = await launch.launch_sandbox(namespace, request, version)
        _check_runs(trial.sandbox)
    except FailedPrecondition as error:
        raise FailedPrecondition(error.reason, f"its trial restore failed: {error}") from None
    await _stop_sandboxes(namespace, snapshot_id)


async def _pin_image(namespace: Namespace, snapshot_id: str) -> None:
    """Resolve the image of a template that was applied while no worker could."""
    mirror, (version, variant) = namespace.mirror, _find(namespace, snapshot_id)
    if not version.image_digest:
        worker = mirror.view.worker(variant.worker_id)
        digest = await templates.resolve_root(namespace, worker, version.spec)
        await mirror.write(lambda fleet: versions.pin(fleet, version, digest, mirror.now()))


async def _checkpoint(namespace: Namespace, sandbox: pb.Sandbox) -> None:
    labels = {protocol.TEMPLATE_LABEL: sandbox.metadata[protocol.TEMPLATE_LABEL]}
    request = pb.CheckpointSandboxRequest(
        sandbox_id=sandbox.sandbox_id, snapshot_id=sandbox.sandbox_id, labels=labels
    )
    try:
        # The last leader's checkpoint may have finished meanwhile.
        with contextlib.suppress(AlreadyExists):
            await snapshots.checkpoint_sandbox(namespace, sandbox, request)
    except FailedPrecondition:
        # A checkpoint also fails if the command has just exited, which is the better explanation.
        await asyncio.sleep(_EXIT_SECONDS)
        _check_runs(records.find(await namespace.mirror.latest(), sandbox.sandbox_id))
        raise


def _check_runs(sandbox: pb.Sandbox) -> None:
    if sandbox.state == pb.SANDBOX_STATE_EXITED and sandbox.HasField("exit_code"):
        message = f"its command exited with {sandbox.exit_code}; a template's must keep running"
        raise FailedPrecondition("NOT_READY", message)
    if has_ended(sandbox):
        state = format_enum(pb.SandboxState, sandbox.state)
        raise FailedPrecondition("NOT_READY", f"it is {state}: {sandbox.state_reason}")


async def _watch(namespace: Namespace, snapshot_id: str) -> None:
    """Raise once the variant is no longer wanted, or the worker that has its sandbox is LOST."""
    while _find(namespace, snapshot_id):
        fleet = namespace.mirror.view
        for sandbox_id in (snapshot_id, builds.trial_id(snapshot_id)):
            record = fleet.sandboxes.get(sandbox_id)
            worker = record and fleet.workers.get(record.sandbox.worker_id)
            if record and worker and worker.lost_time and records.is_live(fleet, record.sandbox):
                raise WorkerUnreachable(worker, "it is LOST")
        await asyncio.sleep(_POLL_SECONDS)


def _find(namespace: Namespace, snapshot_id: str) -> tuple[pb.Template, pb.Variant]:
    """Return a BUILDING variant, and its version of the template."""
    table = namespace.mirror.view.templates
    template = table.get(table.owners.get(snapshot_id, ""))
    entry = template and versions.find_variant(template.record, snapshot_id)
    if not (template and entry and entry.variant.state == pb.VARIANT_STATE_BUILDING):
        raise NotFound("TEMPLATE_NOT_FOUND", "the template no longer needs this build")
    is_wanted = entry.variant.version == template.wanted.version
    return template.wanted if is_wanted else template.serving, entry.variant


def _is_building(namespace: Namespace, snapshot_id: str) -> bool:
    with contextlib.suppress(NotFound):
        return bool(_find(namespace, snapshot_id))
    return False


async def _stop_sandboxes(namespace: Namespace, snapshot_id: str) -> None:
    for sandbox_id in (snapshot_id, builds.trial_id(snapshot_id)):
        record = namespace.mirror.view.sandboxes.get(sandbox_id)
        if record and not has_ended(record.sandbox):
            await stop.stop_sandbox(namespace, sandbox_id, 0)


async def _read_output(namespace: Namespace, snapshot_id: str) -> str:
    """Return the end of the output of the build and of its trial, as far as it can be read."""
    output = bytearray()

    async def read(sandbox_id: str) -> None:
        request = pb.StreamLogsRequest(sandbox_id=sandbox_id)
        async with contextlib.aclosing(logs.stream_logs(namespace, request)) as pieces:
            async for piece in pieces:
                output.extend(piece.stdout + piece.stderr)
                del output[: -builds.MAX_OUTPUT_BYTES]

    for sandbox_id in (snapshot_id, builds.trial_id(snapshot_id)):
        with contextlib.suppress(RewarmError):
            await tasks.finishes_within(_LOG_SECONDS, read(sandbox_id))
    return output.decode(errors="replace")
