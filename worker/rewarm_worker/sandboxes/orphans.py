"""Removes a sandbox that no runner owns: a dropped standby, or one whose record was lost."""

import asyncio
import shutil
import signal
from pathlib import Path

from rewarm_worker.driver import RecoveryState
from rewarm_worker.sandboxes.context import WorkerContext
from rewarm_worker.system import original_id


async def remove(context: WorkerContext, folder: Path) -> None:
    """Kill the sandbox, and release all that it holds. Safe to repeat after an error."""
    handle = context.driver.recover(folder, RecoveryState())
    # One of the runtime's helper processes can outlast the sandbox.
    await handle.abort()
    await handle.signal(signal.SIGKILL)
    await context.driver.destroy(folder)
    await context.network.detach(original_id.read(folder))
    await asyncio.to_thread(shutil.rmtree, folder)
