"""Waiting for a sandbox to start or to go, as its shim and its driver tell."""

import asyncio
import contextlib
import signal

from rewarm._system import tasks
from rewarm.errors import FailedPrecondition, RewarmError
from rewarm_worker.drivers.base import Driver, Phase
from rewarm_worker.drivers.gvisor import checkpointer
from rewarm_worker.sandboxes import logs
from rewarm_worker.sandboxes.folder import Folder

_START_SECONDS = 600
_GONE_INTERVAL = 0.25


async def started(driver: Driver, folder: Folder, *, is_restore: bool) -> None:
    """Until the command runs, or has run. Raises if it never will."""
    reason = "RESTORE_FAILED" if is_restore else "START_FAILED"
    try:
        async with asyncio.timeout(_START_SECONDS):
            await tasks.first_of(_running(driver, folder), folder.process.ended())
            if folder.process.is_alive and (
                not is_restore or await checkpointer(driver).answers(folder)
            ):
                return
            await folder.process.ended()
    except TimeoutError:
        raise FailedPrecondition(reason, f"it did not start within {_START_SECONDS} s") from None
    ending, code = await driver.ending(folder), folder.process.exit_code
    if ending.out_of_memory and code != 0:
        raise FailedPrecondition(reason, "it ran out of memory as it started")
    if ending.start_error or code is None:
        raise FailedPrecondition(reason, ending.start_error or "its launch was killed")
    # A plain exit code is the command's own, and running it again would repeat what it has done.
    said = logs.complaint(folder.path)
    if is_restore and (code >= 128 or said.startswith(("panic:", "fatal error:"))):
        message = f"it died with {code} as soon as it was restored"
        raise FailedPrecondition(reason, f"{message}: {said}" if said else message)


async def gone(driver: Driver, folder: Folder) -> None:
    """A container can outlive its shim. An engine that does not answer proves nothing."""
    await folder.process.ended()
    while True:
        with contextlib.suppress(RewarmError):
            if await driver.phase(folder) is Phase.GONE:
                return
        await asyncio.sleep(_GONE_INTERVAL)


async def killed(driver: Driver, folder: Folder, seconds: float) -> bool:
    """Send SIGKILL, and say whether it has gone within that time."""
    await driver.send(folder, signal.SIGKILL)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await gone(driver, folder)
        return True
    return False


async def _running(driver: Driver, folder: Folder) -> None:
    while await driver.phase(folder) is not Phase.RUNNING:  # noqa: ASYNC110
        await asyncio.sleep(driver.start_interval)
