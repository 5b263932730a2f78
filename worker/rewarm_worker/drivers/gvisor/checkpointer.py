"""Checkpoints a gVisor sandbox.

Newer builds of runsc keep the sandbox, paused. Older ones end it, so resuming restores it in place.
"""

import asyncio
import contextlib
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from rewarm import v1 as pb
from rewarm._system import tasks
from rewarm.errors import FailedPrecondition, RewarmError
from rewarm_worker.drivers.gvisor import handshakes
from rewarm_worker.drivers.gvisor.handle import STATE_FILE, GvisorHandle
from rewarm_worker.system import bridge_process, disk, execs, logs
from rewarm_worker.system.shim_process import ShimProcess

_SPARE_BYTES = 16 * 2**20
# An export makes garbage in gVisor's heap, which Go lets double. With many small files that heap
# is most of the sandbox's memory, so an export gets twice the limit, and this much more.
_HEADROOM_BYTES = 128 * 2**20
# After a failed checkpoint, an old build's sandbox either ends at once or was never touched.
_EXIT_SECONDS = 2


class GvisorCheckpointer:
    def __init__(self, handle: GvisorHandle, *, allow_lossy: bool) -> None:
        self._handle = handle
        self._allow_lossy = allow_lossy
        # `runsc checkpoint` has a shim of its own, so that it outlives the worker too.
        self._writer = ShimProcess(handle.folder / "checkpoint")
        self._files = self._writer.folder / "image"

    def check(self) -> None:
        self._handle.check_exact_build()
        build = self._handle.build
        if not (build.keeps_running or self._allow_lossy):
            raise FailedPrecondition(
                "RUNSC_TOO_OLD",
                f"runsc {build.version} ends a sandbox even when its checkpoint fails, so it takes "
                "none; run new sandboxes under a later runsc, or accept the risk with the "
                "worker's --allow-lossy-checkpoints",
            )
        if self._handle.state.has_network and not (build.keeps_running or build.drops_connections):
            raise FailedPrecondition(
                "RUNSC_TOO_OLD",
                f"runsc {build.version} cannot checkpoint a sandbox with a network: any TCP "
                "connection of the last minute would fail the checkpoint, and end the sandbox",
            )
        if self._handle.legacy_exec and self._has_open_file(execs.STDIO_PREFIX):
            raise FailedPrecondition(
                "EXEC_RUNNING",
                "a process that an exec started still has its input or output, and no snapshot of "
                "that can be restored; end it, or start it with all three redirected",
            )

    @property
    def can_resume(self) -> bool:
        handle = self._handle
        restores_in_place = not handle.build.keeps_running and handle.state.is_from_this_boot
        return handle.is_alive or restores_in_place

    def estimate_size(self) -> int:
        handle = self._handle
        memory = handle.cgroup.memory_in_use if handle.uses_cgroups else handle.state.memory_bytes
        return memory + _SPARE_BYTES

    def add_headroom(self) -> None:
        self._handle.cgroup.resize_memory(2 * self._handle.state.memory_bytes + _HEADROOM_BYTES)

    async def pause(self) -> None:
        if not await tasks.finishes_within(_EXIT_SECONDS, self._wait_bridge_closed()):
            raise FailedPrecondition(
                "EXEC_RUNNING",
                "a process in the sandbox holds the worker's connection to init open, and no "
                "snapshot of that can be restored; end the process",
            )
        if self._handle.build.keeps_running:
            await self._run("pause", reason="CHECKPOINT_FAILED")

    async def save(self, held_descriptors: Sequence[int]) -> Path:
        self._files.mkdir(parents=True)
        flags = [f"--image-path={self._files}"]
        if self._handle.build.keeps_running:
            # Without compression, a restore is four times as fast.
            flags += ["--leave-running", "--compression=none"]
        if self._handle.uses_cgroups and (state := self._handle.read_state()):
            self._handle.cgroup.lift_memory_limit(state.sandbox_pid)
        command = self._handle.command("checkpoint", *flags, self._handle.id)
        await self._writer.start(command, held_descriptors)
        await self._writer.wait()
        if self._writer.exit_code != 0:
            error = logs.first_error_line(self._writer.folder)
            disk.check_not_full(error, "write the snapshot")
            raise FailedPrecondition("CHECKPOINT_FAILED", error or "runsc checkpoint was killed")
        await self._rewrite_handshakes()
        return self._files

    async def resume(self, held_descriptors: Sequence[int], progress: pb.Progress) -> None:
        await self._writer.wait()
        may_have_ended = self._writer.folder.exists() and not self._handle.build.keeps_running
        if may_have_ended and self._handle.state.is_from_this_boot:
            await tasks.finishes_within(_EXIT_SECONDS, self._handle.shim.wait())
            if self._writer.exit_code == 0:
                progress.CopyFrom(pb.Progress(step="resuming"))
                await self._restore_in_place(held_descriptors)
        await self._unpause()
        await asyncio.to_thread(shutil.rmtree, self._writer.folder, ignore_errors=True)

    async def cancel(self) -> None:
        await self._writer.kill()
        await self._writer.wait()
        with contextlib.suppress(RewarmError):
            await self._unpause()

    async def _restore_in_place(self, held_descriptors: Sequence[int]) -> None:
        """Start the restore, unless an earlier worker process has, and wait for it."""
        handle = self._handle
        if not handle.is_alive:
            # The worker may have been killed before `save` got this far.
            await self._rewrite_handshakes()
            await handle.start(handle.start_command(self._files), held_descriptors, is_restore=True)
        handle.probes_restore = True
        await handle.wait_ready()

    async def _rewrite_handshakes(self) -> None:
        build, path = self._handle.build, self._files / STATE_FILE
        if not build.hangs_on_handshakes:
            return
        if build.keeps_running:
            await asyncio.to_thread(handshakes.rewrite, path)
        else:
            draft = self._writer.folder / "draft"
            await asyncio.to_thread(handshakes.rewrite_compressed, path, draft)

    async def _wait_bridge_closed(self) -> None:
        while self._has_open_file(bridge_process.STDIO_PREFIX):  # noqa: ASYNC110
            await asyncio.sleep(self._handle.poll_interval)

    def _has_open_file(self, prefix: str) -> bool:
        state = self._handle.read_state()
        names = _open_file_names(state.sandbox_pid) if state else ()
        return any(name.startswith(prefix) for name in names)

    async def _unpause(self) -> None:
        self._handle.cgroup.restore_memory_limit()
        self._handle.cgroup.resize_memory(self._handle.state.memory_bytes)
        if (state := self._handle.read_state()) and state.status == "paused":
            await self._run("resume", reason="RESTORE_FAILED")

    async def _run(self, verb: str, *, reason: str) -> None:
        if problem := (await self._handle.run(verb, self._handle.id)).describe_error(
            f"runsc {verb}"
        ):
            raise FailedPrecondition(reason, problem)


def _open_file_names(pid: int) -> Iterator[str]:
    for descriptor in Path(f"/proc/{pid}/fd").glob("*"):
        with contextlib.suppress(OSError):
            yield descriptor.readlink().name
