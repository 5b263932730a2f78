"""Runs, checkpoints and restores a tiny sandbox, to prove at startup that a runtime works."""

import asyncio
import contextlib
import os
import secrets
import signal
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from rewarm import v1 as pb
from rewarm._system.machine import boot_id
from rewarm.errors import FailedPrecondition, RewarmError
from rewarm_worker import driver as interface
from rewarm_worker import guest
from rewarm_worker.driver import Driver, Fingerprint
from rewarm_worker.system import file_ops, logs, records
from rewarm_worker.system.shim_process import ShimProcess
from rewarm_worker.v1 import Claim

_ANSWER_SECONDS = 60


class SelfTestSandbox(NamedTuple):
    """The sandbox to test with. If it has a command, its root must have `sleep` too."""

    spec: pb.SandboxSpec
    root: interface.RootFs
    binds: Sequence[interface.BindMount] = ()


Prepare = Callable[[Path], Awaitable[SelfTestSandbox]]
"""Writes what the test's sandbox needs into its folder."""


async def run(
    driver: Driver, scratch: Path, offer: interface.RuntimeOffer, prepare: Prepare
) -> Fingerprint:
    """Return a fingerprint of this one runtime, which says what does not work."""
    scratch.mkdir(exist_ok=True)
    await _clean_up(driver, scratch)
    step = "run"
    try:
        config = await _prepare_config(offer, scratch, prepare)
        handle = await driver.create(config, None)
        await handle.wait_ready()
        if not handle.is_alive:
            error = logs.first_error_line(config.folder)
            raise FailedPrecondition("START_FAILED", error or "it ended at once")
        await _check_init(handle, config)
        step = "restore"
        if os.geteuid():
            raise FailedPrecondition("RESTORE_FAILED", "a restore needs the worker to run as root")
        assert handle.checkpointer
        await handle.checkpointer.pause()
        files = await handle.checkpointer.save(())
        await handle.signal(signal.SIGKILL)
        await handle.wait()
        config = await _prepare_config(offer, scratch, prepare)
        restored = await driver.create(config, files)
        await restored.wait_ready()
        await _check_init(restored, config)
    except (RewarmError, OSError) as error:
        why = f"{offer.runtime.name} could not {step} a test sandbox: {error}"
        return Fingerprint([offer], None, why if step == "run" else "", why)
    finally:
        await _clean_up(driver, scratch)
    return Fingerprint([offer])


async def _check_init(handle: interface.Handle, config: interface.SandboxConfig) -> None:
    """Raise unless init answers, and can run a command if the root has any."""
    stream, code = await handle.open_init_stream(), 0
    try:
        client = await guest.GuestClient.connect(stream.reader, stream.writer, _ANSWER_SECONDS)
        with contextlib.closing(client):
            request = pb.ExecSandboxRequest(command=["sleep", "0"])
            async with asyncio.timeout(_ANSWER_SECONDS):
                if config.spec.command:
                    code = [response async for response in client.exec(request)][-1].exit_code
    except (guest.ConnectionLost, TimeoutError) as error:
        problem = logs.first_error_line(config.folder) or str(error) or "an exec did not finish"
        raise FailedPrecondition("START_FAILED", problem) from None
    finally:
        await stream.close()
    if code:
        raise FailedPrecondition("START_FAILED", f"an exec of `sleep 0` exited with {code}")


async def _prepare_config(
    offer: interface.RuntimeOffer, scratch: Path, prepare: Prepare
) -> interface.SandboxConfig:
    (folder := scratch / secrets.token_hex(8)).mkdir()
    claim = Claim(launch_id=folder.name, sandbox_id="trial", boot_id=boot_id())
    claim.resources.SetInParent()
    spec, root, binds = await prepare(folder)
    return interface.SandboxConfig(
        folder=folder,
        sandbox_id=claim.sandbox_id,
        init_command=guest.init_command((), sandbox_id=claim.sandbox_id, user="", env={}),
        spec=spec,
        root=root,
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
        file_ops.remove_tree(folder)
