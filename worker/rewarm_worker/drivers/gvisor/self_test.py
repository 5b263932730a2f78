"""Runs, checkpoints and restores a tiny sandbox, to prove at startup that a runtime works."""

import asyncio
import contextlib
import os
import secrets
import signal
from pathlib import Path

from rewarm import v1 as pb
from rewarm._system.machine import boot_id
from rewarm.errors import FailedPrecondition, RewarmError
from rewarm_worker import driver as interface
from rewarm_worker import guest
from rewarm_worker.driver import Driver, Fingerprint
from rewarm_worker.system import logs, records
from rewarm_worker.system.cache import remove_tree
from rewarm_worker.system.shim_process import ShimProcess
from rewarm_worker.v1 import Claim

# The host's own `sleep` is the one program that is sure to be there.
_HOST_FOLDERS = ("bin", "lib", "lib64", "usr", "nix")
_ANSWER_SECONDS = 60
_LIMITS = pb.Resources(cpu_millis=2000, memory_bytes=512 * 2**20)


async def run(driver: Driver, scratch: Path, offer: interface.RuntimeOffer) -> Fingerprint:
    """Return a fingerprint of this one runtime, which says what does not work."""
    scratch.mkdir(exist_ok=True)
    await _clean_up(driver, scratch)
    step = "run"
    try:
        handle = await driver.create(config := _prepare_config(offer, scratch), None)
        await handle.wait_ready()
        if not handle.is_alive:
            error = logs.first_error_line(config.folder)
            raise FailedPrecondition("START_FAILED", error or "it ended at once")
        await _check_init(handle, config.folder)
        step = "restore"
        if os.geteuid():
            raise FailedPrecondition("RESTORE_FAILED", "runsc restores only as root")
        assert handle.checkpointer
        await handle.checkpointer.pause()
        files = await handle.checkpointer.save(())
        await handle.signal(signal.SIGKILL)
        await handle.wait()
        restored = await driver.create(config := _prepare_config(offer, scratch), files)
        await restored.wait_ready()
        await _check_init(restored, config.folder)
    except (RewarmError, OSError) as error:
        why = f"{offer.runtime.name} could not {step} a test sandbox: {error}"
        return Fingerprint([offer], None, why if step == "run" else "", why)
    finally:
        await _clean_up(driver, scratch)
    return Fingerprint([offer])


async def _check_init(handle: interface.Handle, folder: Path) -> None:
    """Raise unless init answers, and can run a command."""
    stream = await handle.open_init_stream()
    try:
        client = await guest.GuestClient.connect(stream.reader, stream.writer, _ANSWER_SECONDS)
        with contextlib.closing(client):
            request = pb.ExecSandboxRequest(command=["sleep", "0"])
            async with asyncio.timeout(_ANSWER_SECONDS):
                responses = [response async for response in client.exec(request)]
    except (guest.ConnectionLost, TimeoutError) as error:
        problem = logs.first_error_line(folder) or str(error) or "an exec did not finish"
        raise FailedPrecondition("START_FAILED", problem) from None
    finally:
        await stream.close()
    if code := responses[-1].exit_code:
        raise FailedPrecondition("START_FAILED", f"an exec of `sleep 0` exited with {code}")


def _prepare_config(offer: interface.RuntimeOffer, scratch: Path) -> interface.SandboxConfig:
    folder, binds = scratch / secrets.token_hex(8), []
    (root := folder / "rootfs").mkdir(mode=0o755, parents=True)
    for path in (Path("/", name) for name in _HOST_FOLDERS):
        if path.is_symlink():
            (root / path.name).symlink_to(path.readlink())
        elif path.is_dir():
            binds.append(interface.BindMount(path, str(path)))
    claim = Claim(launch_id=folder.name, sandbox_id="trial", boot_id=boot_id())
    claim.resources.SetInParent()
    return interface.SandboxConfig(
        folder=folder,
        sandbox_id=claim.sandbox_id,
        init_command=guest.init_command((), sandbox_id=claim.sandbox_id, user="", env={}),
        spec=pb.SandboxSpec(command=["sleep", "300"], resources=_LIMITS),
        root=interface.RootFs(root),
        env={"PATH": interface.DEFAULT_PATH},
        binds=binds,
        runtime=offer.runtime,
        cpu_mask=offer.cpu_mask,
        claim_label=records.dumps(claim),
    )


async def _clean_up(driver: Driver, scratch: Path) -> None:
    """Remove the sandboxes of this self-test or an interrupted one, however far they got."""
    for folder in list(scratch.iterdir()):
        handle = driver.recover(folder, interface.RecoveryState())
        await handle.abort()
        await ShimProcess(folder).wait()
        await handle.signal(signal.SIGKILL)
        assert handle.checkpointer
        await handle.checkpointer.cancel()
        await driver.destroy(folder)
        remove_tree(folder)
