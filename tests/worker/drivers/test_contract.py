"""The contract that every driver must pass, driven through the interface alone."""

import asyncio
import contextlib
import secrets
import shutil
import signal
from pathlib import Path

import pytest

from rewarm import v1 as pb
from rewarm._system.machine import boot_id
from rewarm_worker import daemon, guest
from rewarm_worker.driver import RecoveryState, SandboxConfig
from rewarm_worker.images.cache import ImageCache
from rewarm_worker.settings import Settings
from rewarm_worker.system import logs, records
from rewarm_worker.system.disk import Disk
from rewarm_worker.system.host import probe_host
from rewarm_worker.v1 import Claim
from tests.conftest import require_program
from tests.support.microvms import RESOURCES
from tests.support.sandboxes import NEW_RUNSC, own_podman, podman_run_folder

# To test a new driver, add its class here, with the settings that name its programs.
DRIVERS = {
    "gvisor": {"runsc": NEW_RUNSC},
    "container": {"engine": "podman"},
    "microvm": {"qemu": "qemu-system-x86_64", "kernel": "vmlinuz"},
}
SLEEPER = "trap 'exit 7' TERM; echo up; while :; do sleep 0.05; done"


class Harness:
    """One driver on a host of its own, and the sandboxes that a test has started with it."""

    def __init__(self, settings, folder, rootfs):
        self.settings, self.folder, self.rootfs = settings, folder, rootfs
        self.ledger = daemon.open_ledger(folder / "host")

    async def open_driver(self):
        disk = Disk(self.folder)
        images = ImageCache(self.folder / "images", 2**30, disk)
        return await daemon.open_driver(
            self.settings, probe_host(), self.folder, self.ledger.folder, disk, images
        )

    async def set_up(self):
        self.driver = await self.open_driver()
        self.fingerprint = await self.driver.fingerprint()
        self.state = RecoveryState(runtime=self.fingerprint.offers[0].runtime)

    def new_folder(self):
        (folder := self.folder / "sandboxes" / secrets.token_hex(8)).mkdir(parents=True)
        return folder

    async def create(self, folder, *command, restore_from=None):
        spec = pb.SandboxSpec(command=command, resources=RESOURCES, max_processes=64)
        claim = Claim(
            launch_id=folder.name, sandbox_id="box", resources=RESOURCES, boot_id=boot_id()
        )
        config = SandboxConfig(
            folder=folder,
            sandbox_id="box",
            init_command=guest.init_command((), sandbox_id="box", user="", env={}),
            spec=spec,
            root=await self.driver.fetch_root(folder, spec, self.rootfs, pb.Progress()),
            env={"PATH": "/bin", "MOTTO": "warm"},
            runtime=self.state.runtime,
            claim_label=records.dumps(claim),
        )
        return await self.driver.create(config, restore_from)

    async def run(self, script=SLEEPER, restore_from=None):
        folder = self.new_folder()
        handle = await self.create(folder, "sh", "-c", script, restore_from=restore_from)
        await handle.wait_ready()
        return folder, handle

    async def clean_up(self):
        for folder in self.folder.glob("sandboxes/*"):
            handle = self.driver.recover(folder, self.state)
            await handle.signal(signal.SIGKILL)
            await handle.wait()
            await self.driver.destroy(folder)


@pytest.fixture(scope="module", params=DRIVERS)
def shared_harness(request, tmp_path_factory, rootfs):
    folder = tmp_path_factory.mktemp(request.param)
    programs = {flag: Path(require_program(name)) for flag, name in DRIVERS[request.param].items()}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in own_podman(folder).items():
            patch.setenv(name, str(value))
        settings = Settings(sandbox_class=request.param, accel="tcg", **programs)
        harness = Harness(settings, folder, rootfs)
        asyncio.run(harness.set_up())
        yield harness
    shutil.rmtree(podman_run_folder(folder), ignore_errors=True)


@pytest.fixture
async def harness(shared_harness):
    yield shared_harness
    await shared_harness.clean_up()
    shutil.rmtree(shared_harness.folder / "sandboxes", ignore_errors=True)


def join(pieces, stream):
    return b"".join(getattr(piece, stream) for piece in pieces).decode()


@contextlib.asynccontextmanager
async def connect(handle):
    stream = await handle.open_init_stream()
    try:
        client = await guest.GuestClient.connect(stream.reader, stream.writer, 60)
        with contextlib.closing(client):
            yield client
    finally:
        has_closed = await stream.close()
    assert has_closed


async def run_exec(handle, script, **fields):
    request = pb.ExecSandboxRequest(command=["sh", "-c", script], **fields)
    async with connect(handle) as client:
        return [piece async for piece in client.exec(request)]


async def wait_for_output(folder):
    async for _ in logs.read(folder, lambda: True):
        return


async def test_the_fingerprint_offers_a_working_runtime_of_the_drivers_class(harness):
    assert harness.fingerprint.offers[0].runtime.sandbox_class == harness.settings.sandbox_class
    assert harness.fingerprint.why_cannot_run == ""
    assert harness.fingerprint.why_cannot_restore == ""


async def test_a_command_leaves_its_output_and_its_exit_code(harness):
    folder, handle = await harness.run("echo $MOTTO; echo oops >&2; exit 3")
    await handle.wait()
    pieces = [piece async for piece in logs.read(folder, lambda: False)]
    assert join(pieces, "stdout") == "warm\n"
    assert join(pieces, "stderr") == "oops\n"
    assert await handle.exit_result() == (3, False)
    assert not handle.is_alive


async def test_a_ready_sandbox_is_in_the_inventory_with_its_claim(harness):
    folder, handle = await harness.run()
    assert handle.is_alive
    assert harness.ledger.read().claims[folder.name].resources == pb.Resources(**RESOURCES)


async def test_an_exec_has_the_sandboxs_env_and_its_own_output_and_exit_code(harness):
    _, handle = await harness.run()
    pieces = await run_exec(handle, "echo $MOTTO; echo oops >&2; exit 5")
    assert join(pieces, "stdout") == "warm\n"
    assert join(pieces, "stderr") == "oops\n"
    assert pieces[-1].exit_code == 5


@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, 7), (signal.SIGKILL, 137)])
async def test_a_signal_reaches_the_command(harness, number, code):
    folder, handle = await harness.run()
    await wait_for_output(folder)
    await handle.signal(number)
    await handle.wait()
    assert (await handle.exit_result()).code == code


async def test_a_new_driver_recovers_a_running_sandbox(harness):
    folder, _ = await harness.run()
    await wait_for_output(folder)
    handle = (await harness.open_driver()).recover(folder, harness.state)
    await handle.wait_ready()
    assert join(await run_exec(handle, "echo $MOTTO"), "stdout") == "warm\n"
    await handle.signal(signal.SIGTERM)
    await handle.wait()
    assert (await handle.exit_result()).code == 7


async def test_destroy_can_be_repeated(harness):
    folder, handle = await harness.run("true")
    await handle.wait()
    await harness.driver.destroy(folder)
    await harness.driver.destroy(folder)
    assert harness.ledger.read().claims == {}


async def test_a_sandbox_that_was_never_created_can_be_recovered_and_destroyed(harness):
    handle = harness.driver.recover(folder := harness.new_folder(), RecoveryState())
    await handle.abort()
    await handle.wait()
    assert await handle.exit_result() == (None, False)
    await harness.driver.destroy(folder)


async def test_an_aborted_start_leaves_nothing_running(harness):
    handle = await harness.create(folder := harness.new_folder(), "sleep", "600")
    await handle.abort()
    await harness.clean_up()
    assert not handle.is_alive
    assert folder.name not in harness.ledger.read().claims


async def test_a_command_that_cannot_start_leaves_inits_exit_code_and_message(harness):
    handle = await harness.create(folder := harness.new_folder(), "no-such-program")
    await handle.wait_ready()
    await handle.wait()
    code, _ = await handle.exit_result()
    stderr = logs.first_error_line(folder).encode()
    assert "no-such-program" in guest.parse_start_failure(code, stderr)
    await harness.driver.destroy(folder)
    assert harness.ledger.read().claims == {}


async def test_a_new_sandbox_has_no_legacy_exec_even_if_its_record_is_lost(harness):
    folder, handle = await harness.run()
    assert handle.legacy_exec is None
    assert harness.driver.recover(folder, RecoveryState()).legacy_exec is None


async def test_the_stream_to_init_carries_any_bytes(harness):
    _, handle = await harness.run()
    # The last two are the keys that detach from a container by default.
    data = bytes(range(256)) * 4096 + b"\x10\x11"
    assert b"".join(piece.stdout for piece in await run_exec(handle, "cat", stdin=data)) == data


async def test_the_stream_to_an_ended_sandbox_ends_at_once(harness):
    _, handle = await harness.run("true")
    await handle.wait()
    with pytest.raises(guest.ConnectionLost, match="the bridge has closed"):
        await run_exec(handle, "true")


async def test_a_new_stream_replaces_the_old_one(harness):
    _, handle = await harness.run()
    async with connect(handle) as old:
        assert (await run_exec(handle, "true"))[-1].exit_code == 0
        await old.wait_closed()


async def test_a_sandbox_knows_its_id(harness):
    _, handle = await harness.run()
    assert join(await run_exec(handle, "hostname; cat /run/rewarm/sandbox_id"), "stdout") == (
        "box\nbox"
    )


async def test_a_handle_has_a_checkpointer_if_the_capabilities_say_so(harness):
    handle = harness.driver.recover(harness.new_folder(), harness.state)
    assert (handle.checkpointer is not None) == harness.driver.capabilities.can_checkpoint


@pytest.fixture
async def saved(harness):
    """A paused sandbox that has written a file, and its checkpoint files."""
    if not harness.driver.capabilities.can_checkpoint:
        pytest.skip("the driver has no checkpointer")
    folder, handle = await harness.run()
    await run_exec(handle, "echo kept >/tmp/file")
    handle.checkpointer.check()
    await handle.checkpointer.pause()
    return folder, handle, await handle.checkpointer.save(())


async def test_a_checkpoint_restores_in_a_new_sandbox(harness, saved):
    _, handle = await harness.run(restore_from=saved[2])
    assert join(await run_exec(handle, "cat /tmp/file"), "stdout") == "kept\n"


async def test_a_checkpoint_is_no_larger_than_its_estimate(saved):
    _, handle, files = saved
    assert (
        sum(path.stat().st_size for path in files.iterdir()) <= handle.checkpointer.estimate_size()
    )


async def test_a_new_driver_resumes_a_paused_sandbox(harness, saved):
    folder, _, files = saved
    handle = (await harness.open_driver()).recover(folder, harness.state)
    await handle.checkpointer.resume((), pb.Progress())
    assert join(await run_exec(handle, "cat /tmp/file"), "stdout") == "kept\n"
    assert not files.exists()


async def test_a_sandbox_receives_sigterm_after_a_cancelled_checkpoint(saved):
    _, handle, _ = saved
    await handle.checkpointer.cancel()
    await handle.signal(signal.SIGTERM)
    await handle.wait()
    assert (await handle.exit_result()).code == 7
