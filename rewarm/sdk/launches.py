"""Starts sandboxes so that a failure or an interruption leaves none of them behind.

A launch or a checkpoint continues on the server if its caller leaves, and a stop or a deletion
that overtook it would find nothing. So these calls run as jobs, and the cleanup waits for them.
"""

import contextlib
from collections.abc import Coroutine, Iterable, Sequence
from typing import Any

from rewarm import v1 as pb
from rewarm._values import times
from rewarm._values.ids import new_id
from rewarm.errors import DeadlineExceeded, RewarmError, Unavailable
from rewarm.sdk.backends import Backend, Job
from rewarm.sdk.references import SandboxRef

# A fork's snapshot is deleted at once. It lasts this long only if the caller's process is killed.
FORK_SNAPSHOT_SECONDS = 2 * 3600
_POLL_SECONDS = 0.5


async def launch(backend: Backend, requests: Sequence[pb.CreateSandboxRequest]) -> list[pb.Sandbox]:
    """Start all the sandboxes in parallel, or none. A request without an id gets a new one."""
    jobs: list[Job[pb.CreateSandboxResponse]] = []
    has_new_id = [not request.sandbox_id for request in requests]
    try:
        for request in requests:
            request.sandbox_id = request.sandbox_id or new_id("sandbox")
            jobs.append(backend.spawn(backend.client.create_sandbox(request)))
        await backend.wait(*jobs)
        for job in jobs:
            if job.done():
                job.result()
        return [job.result().sandbox for job in jobs]
    except BaseException as error:
        launches = zip(jobs, requests, has_new_id, strict=False)
        undoing = (_undo(backend, job, req.sandbox_id, is_new) for job, req, is_new in launches)
        await _clean_up(backend, undoing, error)
        raise


async def fork(
    backend: Backend, ref: SandboxRef, requests: Sequence[pb.CreateSandboxRequest]
) -> list[pb.Sandbox]:
    """Checkpoint a sandbox, restore it once for each request, and delete the snapshot."""
    snapshot_id = new_id("fork")
    checkpoint = backend.spawn(
        backend.client.checkpoint_sandbox(
            **ref,
            snapshot_id=snapshot_id,
            leave_running=True,
            ttl=times.duration(FORK_SNAPSHOT_SECONDS),
        )
    )

    async def delete_snapshot() -> None:
        await backend.wait(checkpoint)
        await backend.client.delete_snapshot(snapshot_id=snapshot_id)

    twins: list[pb.Sandbox] = []
    try:
        await backend.wait(checkpoint)
        checkpoint.result()
        for request in requests:
            request.snapshot_id = snapshot_id
        twins = await launch(backend, requests)
        # The twins no longer need the snapshot. If this fails, it expires at its ttl.
        with contextlib.suppress(RewarmError):
            await delete_snapshot()
    except BaseException as error:
        stops = (_kill(backend, twin.sandbox_id, twin.uid) for twin in twins)
        await _clean_up(backend, [*stops, delete_snapshot()], error)
        raise
    return twins


async def run_all(
    backend: Backend, steps: Iterable[Coroutine[Any, Any, object]]
) -> list[BaseException]:
    """Run the steps in parallel, each to its end, and return their errors."""
    jobs = [backend.spawn(step) for step in steps]
    for job in jobs:
        await backend.wait(job)
    return [error for job in jobs if (error := job.exception())]


async def _clean_up(
    backend: Backend, steps: Iterable[Coroutine[Any, Any, None]], cause: BaseException
) -> None:
    """Run the steps, and note a failure on the error that made them necessary."""
    for message in {str(error) for error in await run_all(backend, steps)}:
        cause.add_note(f"The cleanup failed, so a sandbox or a snapshot may be left: {message}")


async def _undo(backend: Backend, job: Job[Any], sandbox_id: str, is_new_id: bool) -> None:
    """Stop what a launch has started.

    An id that the caller chose may belong to another sandbox. So with such an id, wait for the
    response, and stop the sandbox only if this call has created it.
    """
    await backend.wait(job, seconds=_POLL_SECONDS if is_new_id else None)
    while not job.done():
        # Stopping the launch cuts a long pull short.
        with contextlib.suppress(RewarmError):
            await _kill(backend, sandbox_id)
        await backend.wait(job, seconds=_POLL_SECONDS)
    if job.cancelled() or isinstance(job.exception(), Unavailable | DeadlineExceeded):
        if is_new_id:
            await _kill(backend, sandbox_id)
    elif job.exception() is None and (is_new_id or job.result().created):
        await _kill(backend, sandbox_id, job.result().sandbox.uid)


async def _kill(backend: Backend, sandbox_id: str, uid: str = "") -> None:
    await backend.client.stop_sandbox(
        sandbox_id=sandbox_id, sandbox_uid=uid, grace_period=times.duration(0)
    )
