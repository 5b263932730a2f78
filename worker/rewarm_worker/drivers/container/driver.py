"""Creates, recovers and destroys containers, and provides the handle on each."""

import asyncio
import csv
import io
import json
import os
import resource
import shutil
import signal
from collections.abc import AsyncGenerator, Sequence
from pathlib import Path
from typing import Any, Self

from rewarm import compat
from rewarm import v1 as pb
from rewarm._values.sandboxes import DEFAULT_SHM_BYTES
from rewarm.errors import FailedPrecondition, InvalidArgument, SetupError, Unavailable
from rewarm_worker import driver, guest, network
from rewarm_worker.admission import claims
from rewarm_worker.admission.ledger import InventoryError
from rewarm_worker.drivers.container.engine import (
    NAME_PREFIX,
    Engine,
    EngineImages,
    EngineInventory,
    find_engine,
)
from rewarm_worker.drivers.shim_handle import ShimHandle, Status
from rewarm_worker.settings import Settings
from rewarm_worker.system import disk, execs, file_ops, logs, pinned_flags
from rewarm_worker.system.bridge_process import BridgeProcess
from rewarm_worker.system.cgroup import Cgroup, SystemdSlice
from rewarm_worker.system.host import Host

_CREATE_SECONDS = 600
# Both engines read an env file by lines of at most this length.
_ENV_LINE_BYTES = 65_535
_NEEDS_PODMAN = "rootfs, network and ports need podman, not Docker"


class ContainerHandle(ShimHandle):
    poll_interval = 0.1

    def __init__(self, engine: Engine, folder: Path) -> None:
        super().__init__(folder)
        self.name = NAME_PREFIX + folder.name
        self._engine = engine
        if not guest.is_init_installed(folder):
            self.legacy_exec = self._exec_without_init

    async def signal(self, number: signal.Signals) -> None:
        await self._engine.run("kill", f"--signal={number.name}", self.name, limit=5)

    async def open_init_stream(self) -> BridgeProcess:
        # The stream is binary, so no bytes in it may mean "detach". Docker reads an empty value
        # as its default, but looks for the keys only on a terminal.
        flags = "--interactive", "--detach-keys=", "--user=0:0", "--workdir=/"
        command = [str(self._engine.path), "exec", *flags, self.name, *guest.BRIDGE_COMMAND]
        return await BridgeProcess.start(command, self.folder)

    def _exec_without_init(self, command: Sequence[str]) -> AsyncGenerator[pb.ExecSandboxResponse]:
        return execs.run([str(self._engine.path), "exec", self.name, *command], self.folder)

    async def _status(self) -> Status:
        try:
            containers = await asyncio.to_thread(self._engine.list_containers, f"name={self.name}")
        except InventoryError as error:
            raise Unavailable("ENGINE_UNAVAILABLE", str(error)) from None
        status, _ = containers.get(self.id, ("exited", ""))
        if status in ("created", "initialized"):
            return Status.STARTING if self.is_alive else Status.GONE
        return Status.GONE if status in ("exited", "dead") else Status.RUNNING

    async def _was_oom_killed(self) -> bool:
        if SystemdSlice(self.id).was_oom_killed:
            return True
        # podman 4 reports an OOM kill only with a file that conmon writes in its working folder.
        return bool((await self._inspect()).get("OOMKilled") or (self.folder / "oom").exists())

    async def _start_error(self) -> str:
        state = await self._inspect()
        if not state.get("StartedAt", "0001").startswith("0001"):
            return ""
        error = state.get("Error") or logs.first_error_line(self.folder)
        return error or "the engine did not start the container"

    async def _inspect(self) -> Any:
        return (await self._engine.inspect("container", self.name) or {}).get("State", {})


class ContainerDriver:
    def __init__(self, host: Host, engine: Engine, images: EngineImages, info: Any) -> None:
        self._host = host
        self._engine = engine
        self._images = images
        # podman's `info` has these under "host", and Docker's at the top.
        podman = info.get("host", {})
        has_limits = {"cpu", "memory"} <= set(podman.get("cgroupControllers") or ())
        has_limits |= bool(info.get("MemoryLimit") and info.get("CpuCfsQuota"))
        why = "" if has_limits else f"{engine.path.name} has no cpu and memory cgroups here"
        self.capabilities = driver.Capabilities(
            can_checkpoint=False, has_host_locks=True, why_no_limits=why
        )
        self._uses_cgroupfs = podman.get("cgroupManager") == "cgroupfs" and not os.geteuid()
        manager = podman.get("cgroupManager") or info.get("CgroupDriver")
        self._uses_slices = manager == "systemd" and SystemdSlice.is_usable()

    @classmethod
    async def open(
        cls, settings: Settings, host: Host, worker_dir: Path, host_dir: Path, space: disk.Disk
    ) -> Self:
        """Find a working engine, and register it so that its containers count in the ledger."""
        path = find_engine(settings.engine, pinned_flags.last_value(worker_dir, "engine"))
        engine = Engine(path, host_dir)
        outcome = await engine.run("info", "--format={{json .}}")
        try:
            info = json.loads(outcome.stdout)
            if outcome.status or info.get("ServerErrors"):
                raise ValueError
        except ValueError:
            why = outcome._replace(status=outcome.status or 1, stdout="").describe_error(
                f"`{path} info`"
            )
            raise SetupError(f"the class container needs a working engine, but {why}") from None
        pinned_flags.pin(worker_dir, "engine", path.name)
        EngineInventory(host_dir).register(engine)
        return cls(host, engine, EngineImages(engine, worker_dir / "engine-images", space), info)

    async def fingerprint(self) -> driver.Fingerprint:
        attributes = {compat.ARCHITECTURE: self._host.architecture}
        runtime = compat.build("container", "v1", attributes, name=self._engine.path.name)
        return driver.Fingerprint([driver.RuntimeOffer(runtime)])

    async def fetch_root(
        self, folder: Path, spec: pb.SandboxSpec, rootfs: Path | None, progress: pb.Progress
    ) -> driver.RootFs:
        if not self._engine.is_podman and (rootfs or network.is_requested(spec)):
            raise FailedPrecondition("HOST_UNFIT", _NEEDS_PODMAN)
        if rootfs:
            return driver.RootFs(rootfs)
        return await self._images.fetch(spec.image, folder.name, progress)

    async def create(
        self, config: driver.SandboxConfig, restore_from: Path | None
    ) -> ContainerHandle:
        assert restore_from is None
        if config.network_namespace and not self._engine.is_podman:
            raise FailedPrecondition("HOST_UNFIT", _NEEDS_PODMAN)
        engine, root, env_file = self._engine, config.root, config.folder / "env-file"
        binary = driver.BindMount(guest.install_init(config.folder), guest.INIT_PATH)
        handle = ContainerHandle(engine, config.folder)
        program, *arguments = *config.init_command, *root.main_command(config.spec)
        # podman takes a JSON list, and would otherwise look for one in the program's name.
        entrypoint = json.dumps([program]) if engine.is_podman else program
        words = [*self._runtime_flags(), "create", f"--name={handle.name}", *self._flags(config)]
        words += [f"--env-file={env_file}", f"--entrypoint={entrypoint}"]
        words += [f"--mount={_format_mount(binary)}"]
        words += ["--rootfs", f"{root.path}:O"] if root.path else [root.digest]
        file_ops.replace(env_file, _format_env(config).encode())
        try:
            outcome = await engine.run(*words, *arguments, limit=_CREATE_SECONDS)
        finally:
            env_file.unlink()
        if problem := outcome.describe_error(f"{engine.path.name} create"):
            disk.check_not_full(problem, "create the container")
            raise FailedPrecondition("START_FAILED", problem)
        command = [str(engine.path), "start", "--attach", handle.name]
        await handle.start(command, config.held_descriptors, is_restore=False)
        return handle

    def recover(self, folder: Path, state: driver.RecoveryState) -> ContainerHandle:
        self._images.hold(state.image_digest, folder.name)
        return ContainerHandle(self._engine, folder)

    async def destroy(self, folder: Path) -> None:
        self._images.release(folder.name)
        outcome = await self._engine.run("rm", "--force", "--volumes", NAME_PREFIX + folder.name)
        if outcome.status != 0 and "no such container" not in outcome.stderr.lower():
            raise Unavailable(
                "ENGINE_UNAVAILABLE", outcome.describe_error(f"{self._engine.path.name} rm")
            )
        if self._uses_cgroupfs:
            await Cgroup(folder.name).remove()
        await SystemdSlice(folder.name).remove()

    def _flags(self, config: driver.SandboxConfig) -> list[str]:
        spec, namespace = config.spec, config.network_namespace
        flags = ["--pull=never", f"--label={self._engine.host_label}"]
        flags += [f"--hostname={guest.host_name(config.sandbox_id)}"]
        # Init starts each process as the image's user. It has only the engine's usual capabilities.
        flags += ["--user=0:0", f"--tmpfs={guest.RUN_PATH}:mode=755,size=1m"]
        flags += [f"--label={claims.LABEL}={config.claim_label}"]
        # The shim keeps the log.
        flags += ["--log-driver=none", "--security-opt=no-new-privileges"]
        flags += [f"--network=ns:{namespace}" if namespace else "--network=none"]
        flags += [f"--shm-size={spec.shm_size_bytes or DEFAULT_SHM_BYTES}"]
        flags += [f"--workdir={spec.working_dir}"] if spec.working_dir else []
        flags += [f"--mount={_format_mount(bind)}" for bind in config.binds]
        flags += [f"--device=nvidia.com/gpu={gpu_id}" for gpu_id in config.gpu_ids]
        if not self.capabilities.why_no_limits:
            memory = spec.resources.memory_bytes
            flags += [f"--cpus={spec.resources.cpu_millis / 1000}"]
            flags += [f"--memory={memory}", f"--memory-swap={memory}"]
            flags += [f"--pids-limit={spec.max_processes}"]
        if self._uses_cgroupfs:
            # podman would make a parent of its own, and one for conmon, and never remove them.
            flags += [f"--cgroup-parent=/{Cgroup(config.folder.name).name}", "--cgroups=no-conmon"]
        if self._uses_slices:
            flags += [f"--cgroup-parent={SystemdSlice(config.folder.name).name}"]
        if self._engine.is_podman:
            # podman would pass on the worker's proxy settings, and ask for rlimits above its own.
            flags += ["--http-proxy=false"]
            flags += [f"--ulimit={name}={limit}:{limit}" for name, limit in _max_rlimits().items()]
            # Unlike Docker, it would also copy the host's /etc/hosts, and keep low ports for root.
            flags += ["--no-hosts", "--sysctl=net.ipv4.ip_unprivileged_port_start=0"]
        return flags

    def _runtime_flags(self) -> list[str]:
        """Prefer runc where both versions of cgroups are mounted, since crun refuses such hosts."""
        is_hybrid = self._engine.is_podman and Path("/sys/fs/cgroup/unified").exists()
        return ["--runtime=runc"] if is_hybrid and shutil.which("runc") else []


def _max_rlimits() -> dict[str, int]:
    """Return our hard limits, capped at the kernel's ceilings as podman caps its own."""
    limits = {}
    for name, kind, ceiling in (
        ("nofile", resource.RLIMIT_NOFILE, "fs/nr_open"),
        ("nproc", resource.RLIMIT_NPROC, "kernel/pid_max"),
    ):
        limit, hard = int(Path("/proc/sys", ceiling).read_text()), resource.getrlimit(kind)[1]
        limits[name] = limit if hard == resource.RLIM_INFINITY else min(limit, hard)
    return limits


def _format_env(config: driver.SandboxConfig) -> str:
    lines = []
    for name, value in config.env.items():
        if config.root.env.get(name) != value:
            lines.append(line := f"{name}={value}\n")
            if "\n" in value or "\r" in value or len(line.encode()) > _ENV_LINE_BYTES:
                rule = "must be one line of under 64 KiB for the class container"
                raise InvalidArgument.of([(f"spec.env.{name}", f"{rule}; mount a file instead")])
    return "".join(lines)


def _format_mount(bind: driver.BindMount) -> str:
    """Format a --mount as CSV, which both engines read, so that a path can hold a comma."""
    fields = ["type=bind", f"source={bind.source}", f"target={bind.target}"]
    fields += ["readonly"] if bind.read_only else []
    line = io.StringIO()
    csv.writer(line, lineterminator="").writerow(fields)
    return line.getvalue()
