"""The driver for the class container: the podman or Docker CLI."""

import asyncio
import contextlib
import csv
import io
import json
import os
import resource
import shutil
import signal
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import Any

from rewarm import v1 as pb
from rewarm._system import commands
from rewarm._system.commands import Outcome
from rewarm._values.sandboxes import DEFAULT_SHM_BYTES
from rewarm.errors import FailedPrecondition, InvalidArgument, SetupError, Unavailable
from rewarm_worker import disk, stored
from rewarm_worker.accounts import claims
from rewarm_worker.accounts.inventory import NAME_PREFIX, Engine, InventoryError
from rewarm_worker.drivers import pulls
from rewarm_worker.drivers.base import Bind, Ending, Phase, Plan, Root
from rewarm_worker.drivers.cgroup import Cgroup
from rewarm_worker.drivers.engine_images import EngineImages
from rewarm_worker.sandboxes import logs
from rewarm_worker.sandboxes.folder import Folder, parse_env

_COMMAND_SECONDS, _CREATE_SECONDS = 60, 600
# Both engines read an env file by lines of at most this length.
_ENV_LINE_BYTES = 65_535


class Container:
    has_host_locks = True
    start_interval = 0.1

    def __init__(
        self, engine: Engine, images: EngineImages, unenforceable: str, *, uses_cgroupfs: bool
    ) -> None:
        self.unenforceable = unenforceable
        self._engine = engine
        self._images = images
        self._uses_cgroupfs = uses_cgroupfs

    @classmethod
    async def open(cls, engine: Engine, images: EngineImages) -> "Container":
        outcome = await commands.run([engine.path, "info", "--format={{json .}}"], _COMMAND_SECONDS)
        try:
            info = json.loads(outcome.stdout)
            if outcome.status or info.get("ServerErrors"):
                raise ValueError
        except ValueError:
            said = Outcome(outcome.status or 1, "", outcome.stderr).problem(f"`{engine.path} info`")
            raise SetupError(f"the class container needs a working engine, but {said}") from None
        # podman says this under "host", and Docker at the top.
        host = info.get("host", {})
        able = {"cpu", "memory"} <= set(host.get("cgroupControllers") or ()) or (
            info.get("MemoryLimit") and info.get("CpuCfsQuota")
        )
        return cls(
            engine,
            images,
            "" if able else f"{engine.path.name} has no cpu and memory cgroups here",
            uses_cgroupfs=host.get("cgroupManager") == "cgroupfs" and not os.geteuid(),
        )

    async def fetch(self, folder: Folder, rootfs: Path | None, progress: pb.Progress) -> Root:
        spec = folder.record.recipe.spec
        if not self._engine.is_podman and (rootfs or folder.record.recipe.has_network):
            raise FailedPrecondition(
                "HOST_UNFIT", "rootfs, network and ports need podman, not Docker"
            )
        if rootfs:
            return Root(rootfs)
        if (image := await self._inspect("image", spec.image)) is None:
            pull = [str(self._engine.path), "pull", "--quiet"]
            if self._engine.is_podman and pulls.is_on_loopback(spec.image):
                pull.append("--tls-verify=false")
            # With its transport spelled out, no name can mean a path of the host.
            named = f"docker://{spec.image}" if self._engine.is_podman else spec.image
            await pulls.run([*pull, named], spec.image, progress)
            if (image := await self._inspect("image", spec.image)) is None:
                message = f"the engine has no image {spec.image}, although it has pulled it"
                raise FailedPrecondition("IMAGE_PULL_FAILED", message)
            self._images.note_pull(image["Id"], image["Size"])
        self._images.hold(image["Id"], folder.launch_id)
        config = image.get("Config") or {}
        return Root(
            path=None,
            digest=image["Id"],
            command=pulls.default_command(config),
            env=parse_env(config.get("Env") or ()),
        )

    async def create(self, folder: Folder, plan: Plan) -> list[str]:
        spec, env_file = folder.record.recipe.spec, folder.path / "env-file"
        program, *arguments = spec.command or plan.root.command
        # A JSON list, which podman would otherwise look for in the program's name.
        entrypoint = json.dumps([program]) if self._engine.is_podman else program
        source = ["--rootfs", f"{plan.root.path}:O"] if plan.root.path else [plan.root.digest]
        stored.replace(env_file, _env_lines(plan).encode())
        try:
            flags = [
                *self._flags(folder, plan),
                f"--env-file={env_file}",
                f"--entrypoint={entrypoint}",
            ]
            outcome = await self._run(
                *self._runtime(), "create", *flags, *source, *arguments, limit=_CREATE_SECONDS
            )
        finally:
            env_file.unlink()
        if problem := outcome.problem(f"{self._engine.path.name} create"):
            disk.check_output(problem, "create the container")
            raise FailedPrecondition("START_FAILED", problem)
        return [str(self._engine.path), "start", "--attach", _name(folder)]

    def adopt(self, folder: Folder) -> None:
        self._images.hold(folder.record.recipe.rootfs_digest, folder.launch_id)

    async def phase(self, folder: Folder) -> Phase:
        try:
            found = await asyncio.to_thread(self._engine.statuses, f"name={_name(folder)}")
        except InventoryError as error:
            raise Unavailable("ENGINE_UNAVAILABLE", str(error)) from None
        status, _ = found.get(folder.launch_id, ("exited", ""))
        if status in ("created", "initialized"):
            return Phase.STARTING if folder.process.is_alive else Phase.GONE
        return Phase.GONE if status in ("exited", "dead") else Phase.RUNNING

    @contextlib.asynccontextmanager
    async def exec_command(
        self, folder: Folder, command: Sequence[str]
    ) -> AsyncIterator[list[str]]:
        yield [str(self._engine.path), "exec", _name(folder), *command]

    def lost_sandbox_at(self, stderr: bytes) -> int | None:
        """The engines end an exec with its container, and say nothing."""
        return None

    async def send(self, folder: Folder, number: signal.Signals) -> None:
        await self._run("kill", f"--signal={number.name}", _name(folder), limit=5)

    async def ending(self, folder: Folder) -> Ending:
        state = (await self._inspect("container", _name(folder)) or {}).get("State", {})
        has_run = not state.get("StartedAt", "0001").startswith("0001")
        error = state.get("Error") or logs.complaint(folder.path) or "the engine did not start it"
        # podman 4 says that only with a file, which conmon drops where it was started.
        killed = state.get("OOMKilled") or (folder.path / "oom").exists()
        return Ending("" if has_run else error, bool(killed))

    async def remove(self, folder: Folder) -> None:
        self._images.release(folder.launch_id)
        outcome = await self._run("rm", "--force", "--volumes", _name(folder))
        if outcome.status != 0 and "no such container" not in outcome.stderr.lower():
            raise Unavailable("ENGINE_UNAVAILABLE", outcome.problem(f"{self._engine.path.name} rm"))
        if self._uses_cgroupfs:
            await Cgroup(folder.launch_id).remove()

    def _flags(self, folder: Folder, plan: Plan) -> list[str]:
        claim, spec = folder.record.claim, folder.record.recipe.spec
        flags = [f"--name={_name(folder)}", "--hostname=sandbox", "--pull=never"]
        flags += [
            f"--label={self._engine.host_label}",
            f"--label={claims.LABEL}={stored.dumps(claim)}",
        ]
        # The shim keeps the log.
        flags += ["--log-driver=none", "--security-opt=no-new-privileges"]
        flags += [
            f"--network=ns:{plan.network_namespace}" if plan.network_namespace else "--network=none"
        ]
        flags += [f"--shm-size={spec.shm_size_bytes or DEFAULT_SHM_BYTES}"]
        flags += [f"--workdir={spec.working_dir}"] if spec.working_dir else []
        flags += [f"--mount={_mount(bind)}" for bind in plan.binds]
        flags += [f"--device=nvidia.com/gpu={gpu_id}" for gpu_id in claim.gpu_ids]
        if not self.unenforceable:
            memory = spec.resources.memory_bytes
            flags += [f"--cpus={spec.resources.cpu_millis / 1000}"]
            flags += [f"--memory={memory}", f"--memory-swap={memory}"]
            flags += [f"--pids-limit={spec.max_processes}"]
        if self._uses_cgroupfs:
            # podman would make a parent of its own, and one for conmon, and never remove them.
            flags += [f"--cgroup-parent=/{Cgroup(folder.launch_id).name}", "--cgroups=no-conmon"]
        if self._engine.is_podman:
            # It would pass on the worker's proxy settings, and raise limits that it may not raise.
            flags += ["--http-proxy=false"]
            flags += [f"--ulimit={name}={most}:{most}" for name, most in _own_limits().items()]
        return flags

    def _runtime(self) -> list[str]:
        """crun, podman's usual choice, refuses hosts that mount both versions of cgroups."""
        is_hybrid = Path("/sys/fs/cgroup/unified").exists()
        if self._engine.is_podman and is_hybrid and shutil.which("runc"):
            return ["--runtime=runc"]
        return []

    async def _inspect(self, kind: str, name: str) -> dict[str, Any] | None:
        outcome = await self._run(kind, "inspect", name)
        return json.loads(outcome.stdout)[0] if outcome.status == 0 else None

    async def _run(self, *words: str, limit: float = _COMMAND_SECONDS) -> Outcome:
        return await commands.run([self._engine.path, *words], limit)


def _name(folder: Folder) -> str:
    return NAME_PREFIX + folder.launch_id


def _own_limits() -> dict[str, int]:
    """podman lowers its own to the kernel's ceilings, which no child of it may then pass."""
    limits = {}
    for name, kind, ceiling in (
        ("nofile", resource.RLIMIT_NOFILE, "fs/nr_open"),
        ("nproc", resource.RLIMIT_NPROC, "kernel/pid_max"),
    ):
        most, hard = int(Path("/proc/sys", ceiling).read_text()), resource.getrlimit(kind)[1]
        limits[name] = most if hard == resource.RLIM_INFINITY else min(most, hard)
    return limits


def _env_lines(plan: Plan) -> str:
    lines = []
    for name, value in plan.env.items():
        if plan.root.env.get(name) != value:
            lines.append(line := f"{name}={value}\n")
            if "\n" in value or "\r" in value or len(line.encode()) > _ENV_LINE_BYTES:
                fault = (
                    "must be one line of under 64 KiB for the class container; mount a file instead"
                )
                raise InvalidArgument.of([(f"spec.env.{name}", fault)])
    return "".join(lines)


def _mount(bind: Bind) -> str:
    """Both engines read this as CSV, so a comma in a path stays part of the path."""
    fields = ["type=bind", f"source={bind.source}", f"target={bind.target}"]
    if bind.read_only:
        fields.append("readonly")
    line = io.StringIO()
    csv.writer(line, lineterminator="").writerow(fields)
    return line.getvalue()
