"""Exports and imports a sandbox's changed files, which is what a reboot adds to a move.

The source's snapshot has one more file, with the sandbox's changes to its image. It also has the
memory, so that the sandbox can go on from it if the reboot fails and the source is gone.
"""

import contextlib
from collections.abc import Awaitable

from rewarm._system import tasks
from rewarm.errors import FailedPrecondition, ResourceExhausted
from rewarm_worker import guest
from rewarm_worker.guest import changes
from rewarm_worker.sandboxes.sandbox import Sandbox

# In a source's folder, this file shows that its processes may be stopped. In a target's, it shows
# that the import has yet to finish.
CHANGES = "changes"
TRANSFER_SECONDS = 600
# A command that cannot cope with its own files usually exits at once.
PROBATION_SECONDS = 5
# The files are in the sandbox's memory. The rest of the limit is for their names.
_SIZE_FACTOR = 2


async def export_changes(sandbox: Sandbox) -> None:
    """Save the changed files. The processes stay stopped, even in a checkpoint that follows."""
    # A write that finished during the export would be lost, although its caller saw a success.
    await sandbox.link.close("the sandbox is being rebooted; try again")
    sandbox.progress.step = "exporting its files"
    sandbox.checkpointer.add_headroom()
    max_bytes = _SIZE_FACTOR * sandbox.status.resources.memory_bytes
    async with sandbox.link.use() as client:
        with (sandbox.folder.path / CHANGES).open("xb") as target:
            await _in_time("export", changes.export_changes(client, target, max_bytes))


async def continue_processes(sandbox: Sandbox) -> None:
    """Continue the processes that an export has stopped, if there was one."""
    path = sandbox.folder.path / CHANGES
    if path.exists() and sandbox.handle.is_alive:
        # Init continues them even if it cannot write the id, which has not changed.
        with contextlib.suppress(FailedPrecondition, ResourceExhausted):
            async with sandbox.link.use() as client:
                await client.set_identity(sandbox.status.sandbox_id, {})
        path.unlink()


async def import_changes(sandbox: Sandbox) -> None:
    """Put the files in place, unless an earlier worker process has."""
    path = sandbox.folder.path / CHANGES
    if not path.exists():
        return
    sandbox.progress.step = "importing its files"
    try:
        with path.open("rb") as source:
            async with sandbox.link.use() as client:
                await _in_time("import", changes.import_changes(client, source))
                await client.set_identity(sandbox.status.sandbox_id, {})
    except guest.ConnectionLost as error:
        raise FailedPrecondition("REBOOT_FAILED", f"cannot import its files: {error}") from None
    path.unlink()


async def check_stays_up(sandbox: Sandbox) -> None:
    """Raise if the command exits at once. The sandbox would end, and its files with it."""
    if sandbox.folder.record.recipe.spec.no_command and sandbox.handle.is_alive:
        return
    if await tasks.finishes_within(PROBATION_SECONDS, sandbox.handle.wait()):
        code, _ = await sandbox.handle.exit_result()
        message = f"its command exited with {code} within {PROBATION_SECONDS} s of the reboot"
        raise FailedPrecondition("REBOOT_FAILED", message)


async def _in_time(action: str, transfer: Awaitable[None]) -> None:
    if not await tasks.finishes_within(TRANSFER_SECONDS, transfer):
        message = f"the {action} of its files did not finish within {TRANSFER_SECONDS} s"
        raise FailedPrecondition("REBOOT_FAILED", message)
