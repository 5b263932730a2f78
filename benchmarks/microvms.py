"""Compares the verdicts on microVMs with real restores, and a restore's time with bare QEMU's."""

import asyncio
import contextlib
import itertools
import json
import os
import re
import secrets
import shutil
import subprocess
import time
from dataclasses import replace
from pathlib import Path

from benchmarks.figures import Figures
from benchmarks.python_site import timed
from rewarm import compat
from rewarm import v1 as pb
from rewarm.errors import NotFound, RewarmError
from rewarm_worker import daemon, guest
from rewarm_worker.driver import SandboxConfig
from rewarm_worker.drivers.qemu import launcher, monitor, ports, runtimes
from rewarm_worker.images.cache import ImageCache
from rewarm_worker.settings import Settings
from rewarm_worker.system import logs
from rewarm_worker.system.disk import Disk
from rewarm_worker.system.host import probe_host
from tests.support.microvms import RESOURCES, microvm_flags, microvm_spec
from tests.support.processes import Server
from tests.support.sandboxes import Worker, execute, make_rootfs

OLD, NEW = "qemu-system-x86_64", "qemu-10"
HOSTS = (
    *((OLD, model, "pc-q35-7.2") for model in ("Nehalem", "Haswell-v4", "EPYC-Rome")),
    (OLD, "Haswell-v4", "pc-q35-7.1"),
    *((NEW, model, "pc-q35-7.2") for model in ("Nehalem", "Haswell-v4", "EPYC-Rome")),
    (NEW, "Haswell-v4", "pc-q35-10.0"),
)
ROUNDS, BOOT_ROUNDS = 11, 3
TICKS, HANG_SECONDS = 5, 15


class Host:
    """The driver of a worker with one QEMU, CPU model and machine type."""

    @classmethod
    async def open(cls, folder: Path, images: ImageCache, qemu: str, model: str, kind: str):
        settings = Settings(
            sandbox_class="microvm", accel="tcg", cpu_model=model, machine_type=kind
        )
        settings = replace(settings, qemu=Path(qemu), kernel=Path(shutil.which("vmlinuz")))
        host = cls()
        host.folder = folder
        host.driver = await daemon.open_driver(settings, probe_host(), folder, folder, None, images)
        vmm = await runtimes.probe(Path(shutil.which(qemu)), settings)
        host.runtimes = [offer.runtime for offer in runtimes.list_offers(vmm)]
        host.name = f"{host.runtimes[0].name}, {kind}"
        return host

    def closest_to(self, stamp: pb.SandboxRuntime) -> pb.SandboxRuntime:
        """Return as much of a stamp as this host has: what a restore gets if nothing refuses it."""
        needed, offered = (
            compat.Runtime.from_proto(stamp),
            map(compat.Runtime.from_proto, self.runtimes),
        )
        best = min(offered, key=lambda it: it.exact != needed.exact)
        features = ",".join(needed.cpu_features & best.cpu_features)
        return compat.build("microvm", "v2", dict(best.exact) | {compat.CPU_FEATURES: features})

    @contextlib.asynccontextmanager
    async def run(self, rootfs: Path, runtime: pb.SandboxRuntime, files: Path | None):
        (folder := self.folder / secrets.token_hex(8)).mkdir()
        spec = pb.SandboxSpec(command=["/workload"], resources=RESOURCES)
        root = await self.driver.fetch_root(folder, spec, rootfs, pb.Progress())
        init = guest.init_command((), sandbox_id="box", user="", env={})
        config = SandboxConfig(folder, spec, root, {}, init_command=init, runtime=runtime)
        handle = await self.driver.create(config, files)
        try:
            yield handle
        finally:
            await handle.abort()
            await handle.wait()
            await self.driver.destroy(folder)


async def _keeps_working(handle) -> bool:
    """Return whether the workload goes on, and a new process can use the CPU too."""
    with contextlib.suppress(RewarmError):
        await handle.wait_ready()
        output = b""
        async for piece in logs.read(handle.folder, lambda: handle.is_alive):
            if (output := output + piece.stdout).count(b"tick") >= TICKS:
                stream = await handle.open_init_stream()
                return await _run_true(stream) == 0
    return False


async def _run_true(stream) -> int:
    try:
        client = await guest.GuestClient.connect(stream.reader, stream.writer, HANG_SECONDS)
        with contextlib.closing(client):
            request = pb.ExecSandboxRequest(command=["/bin/sh", "-c", "true"])
            return [response async for response in client.exec(request)][-1].exit_code
    finally:
        await stream.close()


async def _measure_verdicts(figures: Figures, folder: Path, rootfs: Path) -> None:
    images = ImageCache(folder / "images", 2**30, Disk(folder))
    hosts = [await Host.open(folder, images, *settings) for settings in HOSTS]
    snapshots, outcomes = {}, {}
    for host in hosts:
        async with host.run(rootfs, host.runtimes[0], None) as handle:
            assert await _keeps_working(handle), host.name
            await handle.checkpointer.pause()
            snapshots[host] = await handle.checkpointer.save(())
    for source, target in itertools.product(hosts, hosts):
        stamp, works = source.runtimes[0], False
        async with target.run(rootfs, target.closest_to(stamp), snapshots[source]) as handle:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(HANG_SECONDS):
                    works = await _keeps_working(handle)
        fits = any(compat.matches(stamp, runtime) for runtime in target.runtimes)
        outcomes[source, target] = fits, works
        if fits != works:
            print(f"  {source.name} on {target.name} {'restores' if works else 'FAILS'}")
    verdicts = list(outcomes.values())
    restored = sum(works for _, works in verdicts)
    figures.add("Pairs of microVM runtimes, and those that restore", f"{len(verdicts)}, {restored}")
    false_fits = verdicts.count((True, False))
    figures.add("MicroVMs: false fits", str(false_fits), 0, false_fits)
    figures.add("MicroVMs: false refusals", str(verdicts.count((False, True))))


class Bare:
    """Runs the same guest under QEMU alone, and restores it from a plain migration stream."""

    def __init__(self, launch: Path, folder: Path) -> None:
        self._folder, self._mark = folder, secrets.token_hex(16)
        shutil.copytree(
            launch, folder, symlinks=True, ignore=shutil.ignore_patterns("*.sock", "alive")
        )
        words = json.loads((launch / launcher.PLAN_FILE).read_bytes())["command"]
        # This leaves out the namespaces before, and the confinement after.
        words = words[words.index("-name") - 1 : words.index("-append") + 2]
        memory = r"memory-backend-file,(id=ram,size=\d+).*"
        words = [re.sub(memory, r"memory-backend-ram,\1", word) for word in words]
        self._command = [re.sub(r"/dev/fd/\d+", os.devnull, word) for word in words]

    async def save(self) -> None:
        async with self._run(), monitor.attach(await monitor.connect(self._folder)) as qmp:
            await qmp.execute("migrate-set-parameters", **{"max-bandwidth": 2**40})
            await qmp.execute("stop")
            await qmp.execute("migrate", uri="exec:cat >saved")
            assert (await qmp.wait_for_migration())["status"] == "completed"

    async def restore(self, milliseconds: list[float]) -> None:
        async with contextlib.AsyncExitStack() as stack:
            with timed(milliseconds):
                await stack.enter_async_context(self._run("-incoming", "exec:cat saved"))

    @contextlib.asynccontextmanager
    async def _run(self, *words: str):
        """Start QEMU, and wait for the answer to a first exec."""
        folder = self._folder
        with subprocess.Popen([*self._command, *words], cwd=folder) as process:  # noqa: ASYNC220
            try:
                while not await self._is_running():  # noqa: ASYNC110
                    await asyncio.sleep(0.004)
                await ports.give_order(folder, ports.Order.RUN, time.time_ns(), "", self._mark, "")
                assert await _run_true(await ports.Stream.open(folder, self._mark)) == 0
                yield
            finally:
                process.kill()

    async def _is_running(self) -> bool:
        with contextlib.suppress(monitor.MonitorError):
            async with monitor.attach(await monitor.connect(self._folder)) as qmp:
                while await qmp.status() == "inmigrate":  # noqa: ASYNC110
                    await asyncio.sleep(0.002)
                await qmp.execute("cont")
                return True
        return False


def _measure_times(figures: Figures, folder: Path, rootfs: Path) -> None:
    with contextlib.ExitStack() as stack:
        stack.callback((server := Server(folder)).start().stop)
        worker = Worker(folder / "w", server, "w", *microvm_flags(), "--allow-path", rootfs)
        stack.callback(worker.start().stop)
        worker.wait_for_log('"registered"')
        client, cold_ms, warm_ms, bare_ms = server.client(), [], [], []

        def start(milliseconds: list[float], **fields: object) -> pb.Sandbox:
            with contextlib.suppress(NotFound):
                client.stop_sandbox(sandbox_id="box", grace_period={})
            with timed(milliseconds):
                started = client.create_sandbox(sandbox_id="box", **fields).sandbox
                assert execute(client, "box", "true") == ("", 0)
            return started

        for _ in range(BOOT_ROUNDS):
            launch_id = start(cold_ms, spec=microvm_spec(rootfs, "exec /workload")).launch_id
        bare = Bare(worker.worker_dir / "sandboxes" / launch_id, folder / "bare")
        asyncio.run(bare.save())
        snapshot = client.checkpoint_sandbox(sandbox_id="box", snapshot_id="s").snapshot
        for _ in range(ROUNDS):
            start(warm_ms, snapshot_id="s")
            client.stop_sandbox(sandbox_id="box", grace_period={})
            asyncio.run(bare.restore(bare_ms))
    title = f"A microVM's restore / bare QEMU's, of {snapshot.size_bytes / 2**20:.0f} MiB"
    figures.ratio(title, warm_ms, bare_ms, 1.3, unit="ms")
    figures.ratio("Its cold boot / its restore", cold_ms, warm_ms[:BOOT_ROUNDS], unit="ms")


def _make_rootfs(folder: Path) -> Path:
    rootfs = make_rootfs(folder / "rootfs", shutil.which("busybox-static"))
    source = Path(__file__).with_name("uses_features.c")
    subprocess.run(["cc", "-static", "-o", rootfs / "workload", source], check=True)
    return rootfs


def measure_verdicts(figures: Figures, folder: Path) -> None:
    folder.mkdir(mode=0o700)
    asyncio.run(_measure_verdicts(figures, folder, _make_rootfs(folder)))


def measure(figures: Figures, folder: Path) -> None:
    _measure_times(figures, folder, _make_rootfs(folder))
