"""Fingerprints QEMU, and creates, recovers and destroys its microVMs."""

import asyncio
import json
import secrets
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from typing import Self

from rewarm import v1 as pb
from rewarm._system import microvms, tasks
from rewarm._values.sandboxes import MIN_MICROVM_BYTES
from rewarm.compat import Runtime
from rewarm.errors import FailedPrecondition, SetupError
from rewarm_worker import driver
from rewarm_worker.drivers import self_test
from rewarm_worker.drivers.qemu import initramfs, launcher, machine, monitor, runtimes, tap
from rewarm_worker.drivers.qemu.checkpointer import QemuCheckpointer
from rewarm_worker.drivers.qemu.handle import MARK_FILE, RESOLVERS_FILE, STATE_FILE, QemuHandle
from rewarm_worker.drivers.qemu.inventory import QemuInventory
from rewarm_worker.drivers.qemu.machine import Machine
from rewarm_worker.images import disks
from rewarm_worker.images.cache import ImageCache
from rewarm_worker.settings import Settings
from rewarm_worker.system import file_ops
from rewarm_worker.system.cgroup import Cgroup, why_unusable

# The guest gets this many lines of resolv.conf, which fit in one order. Its libc reads three.
_MAX_RESOLVERS = 16


class QemuDriver:
    def __init__(
        self,
        qemu: Path,
        vmm: runtimes.Vmm,
        kernel: microvms.Kernel,
        worker_dir: Path,
        host_dir: Path,
        images: ImageCache,
    ) -> None:
        self._qemu = qemu
        self._vmm = vmm
        self._modules = kernel.modules
        self._images = images
        self._inventory = QemuInventory(host_dir)
        self._self_test_dir = worker_dir / "trial"
        # Keep a copy of the kernel, since the host's package manager may remove the original.
        self._kernel = worker_dir / machine.KERNEL
        if not (self._kernel.exists() and self._kernel.read_bytes() == kernel.image):
            file_ops.replace(self._kernel, kernel.image)
        self.capabilities = driver.Capabilities(
            can_checkpoint=True,
            has_host_locks=False,
            can_mount=False,
            can_reboot=False,
            why_no_limits=why_unusable(),
            why_no_gpus="a microVM gets no device of the host",
        )

    @classmethod
    async def open(
        cls, settings: Settings, worker_dir: Path, host_dir: Path, images: ImageCache
    ) -> Self:
        microvms.check_host(settings.accelerator)
        qemu, kernel = microvms.find_qemu(settings.qemu), microvms.load_kernel(settings.kernel)
        return cls(qemu, await runtimes.probe(qemu, settings), kernel, worker_dir, host_dir, images)

    async def fingerprint(self) -> driver.Fingerprint:
        offers = runtimes.list_offers(self._vmm)
        result = await self_test.run(self, self._self_test_dir, offers[0], _prepare_self_test)
        return result._replace(offers=offers, takes_snapshots=not result.why_cannot_restore)

    async def fetch_root(
        self, folder: Path, spec: pb.SandboxSpec, rootfs: Path | None, progress: pb.Progress
    ) -> driver.RootFs:
        if rootfs:
            root = await self._images.copy(rootfs, folder.name, progress)
        else:
            root = await self._images.fetch(spec.image, folder.name, progress)
        # Unlike gVisor, Linux can open an image's named pipes, so init need not create them again.
        return replace(await self._images.to_disk(root, folder.name, progress), fifos=())

    async def create(self, config: driver.SandboxConfig, restore_from: Path | None) -> QemuHandle:
        folder, resources = config.folder, config.spec.resources
        if restore_from:
            hardware = Machine.load(restore_from)
            hardware.check_restore(resources)
        else:
            hardware = Machine.plan(resources, self._vmm.accelerator, self._vmm.cpu_identity)
        self._write_files(config, hardware, restore_from)
        handle, cgroup_files = self._handle(folder, driver.RecoveryState()), []
        if not self.capabilities.why_no_limits:
            await tasks.run_to_end(asyncio.to_thread(handle.cgroup.create, resources))
            cgroup_files = handle.cgroup.prepare_member_files()
        if config.network_namespace:
            await tap.create(config.network_namespace)
        (claim_file := self._inventory.claim_file(handle.id)).write_text(config.claim_label)
        plan = {
            "command": self._command(config, hardware, is_restore=bool(restore_from)),
            "claim_file": claim_file,
            "cgroup_files": cgroup_files,
            "guest_bytes": hardware.guest_bytes,
            "checkpoint": restore_from,
        }
        file_ops.replace(folder / launcher.PLAN_FILE, json.dumps(plan, default=str).encode())
        command = [sys.executable, "-I", "-S", launcher.__file__, handle.id]
        await handle.start(command, config.held_descriptors, is_restore=bool(restore_from))
        return handle

    def recover(self, folder: Path, state: driver.RecoveryState) -> QemuHandle:
        if (link := folder / machine.DISK).is_symlink():
            self._images.hold_tree(link.readlink().parent, folder.name)
        return self._handle(folder, state)

    async def destroy(self, folder: Path) -> None:
        self._inventory.claim_file(folder.name).unlink(missing_ok=True)
        if not self.capabilities.why_no_limits:
            await Cgroup(folder.name).remove()
        await self._images.release(folder.name)

    def _handle(self, folder: Path, state: driver.RecoveryState) -> QemuHandle:
        handle = QemuHandle(folder, state, self._inventory)
        handle.checkpointer = QemuCheckpointer(handle)
        return handle

    def _write_files(
        self, config: driver.SandboxConfig, hardware: Machine, restore_from: Path | None
    ) -> None:
        folder = config.folder
        assert config.root.path
        hardware.save(folder)
        (folder / machine.JAIL).mkdir(mode=0o500)
        (folder / machine.DISK).symlink_to(config.root.path / disks.NAME)
        (folder / machine.KERNEL).symlink_to(self._kernel)
        (folder / MARK_FILE).write_text(secrets.token_hex(16))
        for bind in config.binds:
            if bind.target != "/etc/resolv.conf":
                raise FailedPrecondition("HOST_UNFIT", "a microVM can mount no file of the host")
            lines = bind.source.read_text().splitlines(keepends=True)[:_MAX_RESOLVERS]
            (folder / RESOLVERS_FILE).write_text("".join(lines))
        if restore_from:
            shutil.copyfile(restore_from / STATE_FILE, folder / STATE_FILE)
        else:
            file_ops.replace(folder / machine.INITRAMFS, initramfs.build(config, self._modules))

    def _command(
        self, config: driver.SandboxConfig, hardware: Machine, *, is_restore: bool
    ) -> list[str]:
        try:
            version = microvms.read_qemu_version(self._qemu)
        except SetupError as error:
            raise FailedPrecondition("HOST_UNFIT", str(error)) from None
        runtime, namespace = Runtime.from_proto(config.runtime), config.network_namespace
        return [
            *(["nsenter", f"--net={namespace}"] if namespace else []),
            *("unshare", "--ipc", *([] if namespace else ["--net"])),
            *(str(self._qemu), "-name", config.folder.name, *monitor.ARGUMENTS),
            *machine.hardware_arguments(hardware, runtime, has_network=bool(namespace)),
            *machine.boot_arguments(self._vmm.accelerator, is_restore=is_restore),
            *machine.confinement_arguments(version),
        ]


async def _prepare_self_test(folder: Path) -> self_test.SelfTestSandbox:
    """Return a sandbox with an empty disk. The test's two launches share it, as a restore needs."""
    (empty := folder / "empty").mkdir()
    if not (tree := next(folder.parent.glob("*/root"), folder / "root")).exists():
        await disks.build(empty, tree)
    resources = pb.Resources(cpu_millis=1000, memory_bytes=MIN_MICROVM_BYTES)
    return self_test.SelfTestSandbox(pb.SandboxSpec(resources=resources), driver.RootFs(tree))
