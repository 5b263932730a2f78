"""Asks the control plane to suspend or move sandboxes: idle ones, and all of them at a shutdown."""

import asyncio
from typing import NoReturn

import structlog

from rewarm import v1 as pb
from rewarm._system import tasks
from rewarm._values.sandboxes import describe_gpu_connection
from rewarm_worker.sandboxes.context import WorkerContext
from rewarm_worker.sandboxes.manager import SandboxManager

log = structlog.get_logger()

_IDLE_INTERVAL, _EVACUATION_INTERVAL = 0.5, 0.1


async def watch_idleness(manager: SandboxManager) -> NoReturn:
    while True:
        await asyncio.sleep(_IDLE_INTERVAL)
        for sandbox in manager.admitted():
            sandbox.poll_idleness()


async def evacuate_at(stop: asyncio.Event, context: WorkerContext, manager: SandboxManager) -> None:
    """Evacuate at a signal. Return once all that can leave have left, or at a second signal."""
    await stop.wait()
    stop.clear()
    context.terminating.set()
    log.info("evacuating; send the signal again to exit at once", count=len(manager.admitted()))
    for sandbox in manager.admitted():
        if node := sandbox.status.constraints.gpu_connection:
            sandbox.log.warning("cannot leave yet", reason=describe_gpu_connection(node))
    await tasks.race(stop.wait(), _evacuate(context, manager))
    stop.set()
    for sandbox in manager.admitted():
        sandbox.log.warning("left behind", reason=sandbox.status.constraints.no_checkpoint_reason)


async def _evacuate(context: WorkerContext, manager: SandboxManager) -> None:
    while leaving := [
        sandbox
        for sandbox in manager.unfinished()
        if not sandbox.status.constraints.no_checkpoint_reason
    ]:
        for sandbox in leaving:
            if sandbox.status.leave_reason != pb.LEAVE_REASON_TERMINATING:
                sandbox.status.leave_reason = pb.LEAVE_REASON_TERMINATING
                context.status_changed.set()
        await asyncio.sleep(_EVACUATION_INTERVAL)
    # Let the reporter send the last end.
    await asyncio.sleep(_EVACUATION_INTERVAL)
    await context.wait_reported()
