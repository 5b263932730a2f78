"""At boot, a tiny sandbox is really run, checkpointed and restored."""

import os
import secrets
import signal
from pathlib import Path
from typing import NamedTuple

from rewarm import v1 as pb
from rewarm._system.machine import boot_id
from rewarm.errors import FailedPrecondition, RewarmError
from rewarm_worker.cache import remove_tree
from rewarm_worker.drivers.base import DEFAULT_PATH, Bind, Plan, Root
from rewarm_worker.drivers.gvisor import Gvisor
from rewarm_worker.probe.runtimes import Offer
from rewarm_worker.sandboxes import logs, waits
from rewarm_worker.sandboxes.checkpoint import ImageWriter
from rewarm_worker.sandboxes.folder import Folder
from rewarm_worker.v1 import Claim, Recipe, SandboxRecord

# The host's own `sleep` is the one program that is sure to be there.
_HOST_FOLDERS = ("bin", "lib", "lib64", "usr", "nix")
_LIMITS = pb.Resources(cpu_millis=2000, memory_bytes=512 * 2**20)


class Verdict(NamedTuple):
    cannot_run: str = ""
    cannot_restore: str = ""


async def attempt(driver: Gvisor, offer: Offer, place: Path) -> Verdict:
    place.mkdir(exist_ok=True)
    for left in place.iterdir():
        await _clear(driver, Folder(left, SandboxRecord()))
    launch_id = secrets.token_hex(8)
    spec = pb.SandboxSpec(command=["sleep", "300"], resources=_LIMITS)
    record = SandboxRecord(
        claim=Claim(
            launch_id=launch_id, sandbox_id="trial", resources=pb.Resources(), boot_id=boot_id()
        ),
        recipe=Recipe(spec=spec, runtime=offer.runtime, cpu_mask=offer.cpu_mask),
    )
    folder, step = Folder(place / launch_id, record), "run"
    try:
        await _run(driver, folder)
        step = "restore"
        await _move(driver, folder)
    except (RewarmError, OSError) as error:
        why = f"{offer.runtime.name} could not {step} a trial sandbox: {error}"
        return Verdict(why if step == "run" else "", why)
    finally:
        await _clear(driver, folder)
    return Verdict()


async def _run(driver: Gvisor, folder: Folder) -> None:
    (root := folder.path / "rootfs").mkdir(mode=0o755, parents=True)
    binds = []
    for path in (Path("/", name) for name in _HOST_FOLDERS):
        if path.is_symlink():
            (root / path.name).symlink_to(path.readlink())
        elif path.is_dir():
            binds.append(Bind(path, str(path)))
    command = await driver.create(folder, Plan(Root(root), {"PATH": DEFAULT_PATH}, binds))
    await folder.process.start(command, ())
    await waits.started(driver, folder, is_restore=False)
    if not folder.process.is_alive:
        raise FailedPrecondition("START_FAILED", logs.complaint(folder.path) or "it ended at once")


async def _move(driver: Gvisor, folder: Folder) -> None:
    if os.geteuid():
        raise FailedPrecondition("RESTORE_FAILED", "runsc restores only as root, which this is not")
    writer = ImageWriter(folder)
    await writer.write(driver, ())
    await driver.send(folder, signal.SIGKILL)
    await folder.process.ended()
    await folder.process.start(driver.restore_command(folder, writer.image), ())
    await waits.started(driver, folder, is_restore=True)


async def _clear(driver: Gvisor, folder: Folder) -> None:
    """However far it came. A runsc that has yet to make the sandbox would go on to do so."""
    for process in (ImageWriter(folder), folder.process):
        await process.kill()
        await process.ended()
    await driver.send(folder, signal.SIGKILL)
    await driver.remove(folder)
    remove_tree(folder.path)
