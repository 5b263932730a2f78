"""The driver for the class gvisor, and the only one that checkpoints."""

import asyncio
import contextlib
import json
import os
import re
import secrets
import shutil
import signal
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from pathlib import Path

from rewarm import v1 as pb
from rewarm._system import commands
from rewarm._system.commands import Outcome
from rewarm.compat import Runtime
from rewarm.errors import FailedPrecondition
from rewarm_worker import network, stored
from rewarm_worker.accounts import claims
from rewarm_worker.accounts.inventory import RunscRoot, RunscState
from rewarm_worker.drivers import images, oci, overlay, trees
from rewarm_worker.drivers.base import Driver, Ending, Phase, Plan, Root
from rewarm_worker.drivers.cgroup import Cgroup
from rewarm_worker.drivers.images import Fill, Images
from rewarm_worker.probe.runsc import Runsc
from rewarm_worker.sandboxes import logs
from rewarm_worker.sandboxes.execs import STDIO_PREFIX
from rewarm_worker.sandboxes.folder import Folder

NVIDIA_HOOK = "nvidia-container-runtime-hook"
_CPU_MASK = "dev.gvisor.internal.cpufeatures"
_SPEC, _ERRORS = "config.json", "runsc.log"
_COMMAND_SECONDS = 30
_SPARE_DISK, _RUNSC_THREADS = 16 * 2**20, 1024
_LOST_SANDBOX = re.compile(
    rb"(waiting on pid \d+|executing processes for container|loading container[^:]*): .*\n\Z"
)
# These builds take a file that newer kernels show everywhere for a sign of the root namespace.
_HIDE_NET_CORE = 'mount -t tmpfs none /proc/sys/net/core && exec "$@"'


class Gvisor:
    has_host_locks = False
    start_interval = 0.004

    def __init__(
        self,
        builds: Sequence[Runsc],
        root: RunscRoot,
        images: Images,
        unenforceable: str,
        *,
        allow_lossy_checkpoints: bool = False,
    ) -> None:
        self.unenforceable = unenforceable
        self._builds = builds
        self._root = root
        self._images = images
        self._allow_lossy_checkpoints = allow_lossy_checkpoints

    async def fetch(self, folder: Folder, rootfs: Path | None, progress: pb.Progress) -> Root:
        recipe = folder.record.recipe
        if rootfs is None:
            return await self._images.fetch(recipe.spec.image, folder.launch_id, progress)
        # A recipe of format 1 has only a digest, so the user's folder must still be as it was.
        if (wanted := recipe.rootfs_digest) and wanted != await asyncio.to_thread(
            trees.format_1_digest, rootfs
        ):
            message = f"the files in {recipe.spec.rootfs} are not those that the sandbox started on"
            raise FailedPrecondition("ROOTFS_DIFFERS", message)
        # Without root there are no snapshots, and a copy would lose its files' owners.
        if os.geteuid():
            return Root(rootfs)
        return await self._images.copy(rootfs, folder.launch_id, progress)

    async def fetch_saved(self, folder: Folder, download: Fill) -> Root:
        """Find the root file system that the recipe's snapshot was taken on."""
        recipe = folder.record.recipe
        return Root.from_recipe(await self._images.tree(recipe, folder.launch_id, download), recipe)

    async def describe_root(self, folder: Folder, progress: pb.Progress) -> Path:
        """Enter the sandbox's root file system in its recipe, and give the cached tree."""
        recipe = folder.record.recipe
        if recipe.HasField("root"):
            return await self._images.tree(recipe, folder.launch_id, _gone)
        rootfs = Path(recipe.spec.rootfs).resolve() if recipe.spec.rootfs else None
        root = await self.fetch(folder, rootfs, progress)
        assert root.path
        progress.CopyFrom(pb.Progress(step="reading the root file system"))
        recipe.root.CopyFrom(root.to_record(await images.digest_of(root.path)))
        return root.path

    async def create(self, folder: Folder, plan: Plan) -> list[str]:
        recipe, build = folder.record.recipe, self._exact_build(folder)
        assert plan.root.path
        root = replace(plan.root, path=overlay.prepare(folder.path, plan.root.path))
        asked = {each.target for each in recipe.spec.mounts}
        binds = [
            each._replace(source=overlay.pin(folder.path, each.source))
            if each.target in asked
            else each
            for each in plan.binds
        ]
        template = oci.TEMPLATES[_attribute(folder, "spec_version")]
        spec = template(recipe.spec, replace(plan, root=root, binds=binds), build.keeps_running)
        spec["annotations"] = {claims.LABEL: stored.dumps(folder.record.claim)}
        if recipe.cpu_mask:
            spec["annotations"][_CPU_MASK] = recipe.cpu_mask
        if folder.record.claim.gpu_ids:
            hook = {"path": shutil.which(NVIDIA_HOOK), "args": [NVIDIA_HOOK, "prestart"]}
            spec["hooks"] = {"prestart": [hook]}
        if not self.unenforceable:
            group = Cgroup(folder.launch_id)
            group.create(recipe.spec.resources)
            if most := recipe.spec.max_processes:
                # gVisor counts for each user, so this stops a root that goes from one to the next.
                threads_each = 16 if _attribute(folder, "platform") == "ptrace" else 4
                group.limit_tasks(most * threads_each + _RUNSC_THREADS)
            spec["linux"]["cgroupsPath"] = f"/{group.name}"
        stored.replace(folder.path / _SPEC, json.dumps(spec).encode())
        return self._starting(folder, "run")

    def restore_command(self, folder: Folder, image: Path) -> list[str]:
        """In place of the one that `create` gave."""
        return self._starting(folder, "restore", f"--image-path={image}")

    def adopt(self, folder: Folder) -> None:
        self._images.hold(folder.record.recipe, folder.launch_id)
        # One whose record was lost has no recipe. Its spec still names the tree.
        with contextlib.suppress(OSError, ValueError, KeyError):
            named = json.loads((folder.path / _SPEC).read_bytes())["root"]["path"]
            self._images.hold_tree(overlay.tree_of(folder.path) or Path(named), folder.launch_id)

    async def phase(self, folder: Folder) -> Phase:
        if (state := self._root.state(folder.launch_id)) is None:
            return Phase.STARTING if Cgroup(folder.launch_id).pids() else Phase.GONE
        with contextlib.suppress(FileNotFoundError):
            # It holds the spec, and so the env.
            self._root.state_file(folder.launch_id).chmod(0o600)
        return Phase.RUNNING if state.status in ("running", "paused") else Phase.STARTING

    async def answers(self, folder: Folder) -> bool:
        """A restore can succeed, and leave a sandbox that dies at its first instruction."""
        return (await self._run(folder, "ps", folder.launch_id)).status == 0

    @contextlib.asynccontextmanager
    async def exec_command(
        self, folder: Folder, command: Sequence[str]
    ) -> AsyncIterator[list[str]]:
        # In a file, since flags would show the env in `ps`; and not on the disk, which can be full.
        process = json.loads((folder.path / _SPEC).read_bytes())["process"]
        process["args"] = list(command)
        described = self._root.path / f"{folder.launch_id}.exec-{secrets.token_hex(8)}.json"
        pid_file = described.with_suffix(".pid")
        stored.replace(described, json.dumps(process).encode())
        flags = f"--process={described}", f"--internal-pid-file={pid_file}"
        try:
            yield self._command(folder, "exec", *flags, folder.launch_id)
        except BaseException:
            with contextlib.suppress(OSError):
                pid = pid_file.read_text()
                await self._run(folder, "kill", f"--pid={pid}", folder.launch_id, "KILL")
            raise
        finally:
            described.unlink(missing_ok=True)
            pid_file.unlink(missing_ok=True)

    def lost_sandbox_at(self, stderr: bytes) -> int | None:
        found = _LOST_SANDBOX.search(stderr, max(0, len(stderr) - 1000))
        return found.start() if found else None

    async def send(self, folder: Folder, number: signal.Signals) -> None:
        if number != signal.SIGKILL:
            await self._run(folder, "kill", folder.launch_id, number.name)
            return
        # From outside, since a sandbox that hangs would not answer runsc.
        state, pids = self._root.state(folder.launch_id), Cgroup(folder.launch_id).pids()
        for pid in pids or ([state.sandbox_pid] if state else []):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    async def ending(self, folder: Folder) -> Ending:
        error = ""
        if overlay.has_failed(folder.path):
            error = f"cannot mount its files: {logs.complaint(folder.path)}"
        with contextlib.suppress(FileNotFoundError, ValueError):
            for entry in map(json.loads, (folder.path / _ERRORS).read_bytes().splitlines()):
                if entry.get("level") == "error":
                    error = str(entry.get("msg")).partition("\ngoroutine ")[0]
        return Ending(error, Cgroup(folder.launch_id).has_killed_for_memory)

    async def remove(self, folder: Folder) -> None:
        self._forget(folder)
        if not self.unenforceable:
            await Cgroup(folder.launch_id).remove()
        await self._images.release(folder.launch_id)

    def survives_checkpoint(self, folder: Folder) -> bool:
        return self._build(folder).keeps_running

    def check_checkpoint(self, folder: Folder) -> None:
        """Refuse what is known to end in an image that cannot be restored, or in no image."""
        build = self._exact_build(folder)
        if not (build.keeps_running or self._allow_lossy_checkpoints):
            raise FailedPrecondition(
                "RUNSC_TOO_OLD",
                f"runsc {build.version} ends a sandbox even when its checkpoint fails, so it takes "
                "none; run new sandboxes under a later runsc, or accept the risk with the "
                "worker's --allow-lossy-checkpoints",
            )
        if folder.record.address and not (build.keeps_running or build.drops_connections):
            raise FailedPrecondition(
                "RUNSC_TOO_OLD",
                f"runsc {build.version} cannot checkpoint a sandbox with a network: any TCP "
                "connection of the last minute would fail the checkpoint, and end the sandbox",
            )
        if state := self._root.state(folder.launch_id):
            _check_no_exec(state)

    def checkpoint_size(self, folder: Folder) -> int:
        """Estimate the room that a checkpoint needs on the disk."""
        if self.unenforceable:
            return folder.record.recipe.spec.resources.memory_bytes + _SPARE_DISK
        return Cgroup(folder.launch_id).memory_in_use + _SPARE_DISK

    async def freeze(self, folder: Folder, image: Path) -> list[str]:
        """Gives the command that then writes the image."""
        flags = [f"--image-path={image}"]
        if self.survives_checkpoint(folder):
            # Paused, so that it does nothing that its snapshot will do again.
            outcome = await self._run(folder, "pause", folder.launch_id)
            if problem := outcome.problem("runsc pause"):
                raise FailedPrecondition("CHECKPOINT_FAILED", problem)
            # Without compression, a restore is four times as fast.
            flags += ["--leave-running", "--compression=none"]
        if not self.unenforceable and (state := self._root.state(folder.launch_id)):
            Cgroup(folder.launch_id).lift_memory_limit(state.sandbox_pid)
        return self._command(folder, "checkpoint", *flags, folder.launch_id)

    async def thaw(self, folder: Folder) -> None:
        Cgroup(folder.launch_id).restore_memory_limit()
        if (state := self._root.state(folder.launch_id)) and state.status == "paused":
            outcome = await self._run(folder, "resume", folder.launch_id)
            if problem := outcome.problem("runsc resume"):
                raise FailedPrecondition("RESTORE_FAILED", problem)

    def _forget(self, folder: Folder) -> None:
        """What a runsc that was killed has left in its root. Nothing of the sandbox lives."""
        for path in self._root.path.glob(f"*{folder.launch_id}[._]*"):
            path.unlink(missing_ok=True)

    def _starting(self, folder: Folder, *verb: str) -> list[str]:
        self._forget(folder)
        (folder.path / _ERRORS).unlink(missing_ok=True)
        logged = f"--log={folder.path / _ERRORS}", "--log-format=json"
        words = *logged, *verb, f"--bundle={folder.path}", folder.launch_id
        return overlay.wrap(folder.path, self._command(folder, *words, starts=True))

    async def _run(self, folder: Folder, *words: str) -> Outcome:
        return await commands.run(self._command(folder, *words), _COMMAND_SECONDS)

    def _command(self, folder: Folder, *words: str, starts: bool = False) -> list[str]:
        build, record = self._build(folder), folder.record
        command = [str(build.path), f"--root={self._root.path}"]
        command += [f"--network={'sandbox' if record.address else 'none'}"]
        command += [f"--platform={_attribute(folder, 'platform') or build.default_platform}"]
        # In memory, so that writes count against the limit, and never touch the shared image.
        command += ["--overlay2=root:memory"] if build.keeps_running else []
        command += ["--ignore-cgroups"] if self.unenforceable else []
        command += ["--rootless"] if os.geteuid() else []
        command += ["--net-disconnect-ok"] if record.address and build.drops_connections else []
        command += ["--nvproxy"] if record.claim.gpu_ids else []
        if record.address and build.misjudges_namespaces:
            # Every later command joins it too, since the oldest builds' sockets are abstract.
            hiding = ["unshare", "--mount", "sh", "-c", _HIDE_NET_CORE, "sh"] if starts else []
            namespace = network.namespace_path(folder.launch_id)
            command = ["nsenter", f"--net={namespace}", *hiding, *command]
        if starts and "TMPDIR" in os.environ:
            # runsc builds its chroot in /tmp regardless, and old builds then fail to start.
            command = ["env", "-u", "TMPDIR", *command]
        return [*command, *words]

    def _build(self, folder: Folder) -> Runsc:
        """Its own if the worker still has that. Another can usually signal it, and exec in it."""
        digest = _attribute(folder, "gvisor_asset_hash")
        return next((each for each in self._builds if each.digest == digest), self._builds[0])

    def _exact_build(self, folder: Folder) -> Runsc:
        build = self._build(folder)
        if build.digest != _attribute(folder, "gvisor_asset_hash"):
            message = "the worker no longer has this sandbox's runsc; give it as --restorable-runsc"
            raise FailedPrecondition("RUNTIME_GONE", message)
        return build


def checkpointer(driver: Driver) -> Gvisor:
    if isinstance(driver, Gvisor):
        return driver
    raise FailedPrecondition("CLASS_TAKES_NO_SNAPSHOTS", "the class container takes no snapshots")


def _attribute(folder: Folder, key: str) -> str:
    return Runtime.from_proto(folder.record.recipe.runtime).attribute(key)


async def _gone(tree: Path) -> None:
    message = "its root file system has been deleted from the worker's image cache"
    raise FailedPrecondition("ROOTFS_DIFFERS", message)


def _check_no_exec(state: RunscState) -> None:
    if any(name.startswith(STDIO_PREFIX) for name in _open_files(state.sandbox_pid)):
        raise FailedPrecondition(
            "EXEC_RUNNING",
            "a process that an exec started still has its input or output, and no snapshot of "
            "that can be restored; end it, or start it with all three redirected",
        )


def _open_files(pid: int) -> list[str]:
    """Their names, without their folders."""
    found = []
    for descriptor in Path(f"/proc/{pid}/fd").glob("*"):
        with contextlib.suppress(OSError):
            found.append(descriptor.readlink().name)
    return found
