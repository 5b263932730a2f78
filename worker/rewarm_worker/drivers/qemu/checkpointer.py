"""Checkpoints a microVM.

A migration stream would put a header before each page, so that no two snapshots shared any. So
QEMU saves only its devices, and the worker copies the guest's memory from the file that holds it.
"""

import asyncio
import contextlib
import errno
import os
import shutil
from collections.abc import AsyncIterator, Iterator, Sequence
from pathlib import Path

from rewarm import v1 as pb
from rewarm._system import tasks
from rewarm.errors import FailedPrecondition, RewarmError
from rewarm_worker.drivers.qemu import launcher, monitor, ports
from rewarm_worker.drivers.qemu.handle import STATE_FILE, QemuHandle
from rewarm_worker.drivers.qemu.machine import MACHINE_FILE
from rewarm_worker.system import disk

_ANSWER_SECONDS = 60
# A cancellation gets little time, since a stop waits for it, and works even if it fails.
_CANCEL_SECONDS = 5


class QemuCheckpointer:
    def __init__(self, handle: QemuHandle) -> None:
        self._handle = handle
        self._files = handle.folder / "checkpoint"

    def check(self) -> None:
        """Do nothing, since any microVM can be saved."""

    @property
    def can_resume(self) -> bool:
        return self._handle.is_alive

    def estimate_size(self) -> int:
        with contextlib.suppress(OSError):
            return self._memory_path.stat().st_blocks * 512 + monitor.MAX_STATE_BYTES
        return 0

    def add_headroom(self) -> None:
        """Do nothing, since a guest's memory cannot grow."""

    async def pause(self) -> None:
        folder = self._handle.folder
        async with _step("CHECKPOINT_FAILED", "pause the microVM"):
            await ports.give_order(folder, ports.Order.FREEZE)
            async with monitor.attach(await monitor.connect(folder)) as qmp:
                await qmp.execute("stop")

    async def save(self, held_descriptors: Sequence[int]) -> Path:
        """Save the paused guest's devices and memory, and return their folder.

        Nothing may connect to a port meanwhile, since QEMU would write to the guest's memory.
        """
        folder = self._handle.folder
        async with (
            _step("CHECKPOINT_FAILED", "save the microVM's devices"),
            monitor.attach(await monitor.connect(folder)) as qmp,
        ):
            state = await qmp.save_state()
        try:
            self._files.mkdir()
            (self._files / STATE_FILE).write_bytes(state)
            shutil.copyfile(folder / MACHINE_FILE, self._files / MACHINE_FILE)
            await tasks.run_to_end(asyncio.to_thread(_copy_memory, self._memory_path, self._files))
        except OSError as error:
            disk.check_not_full(str(error), "write the snapshot")
            message = f"cannot save the microVM's memory: {error.strerror or error}"
            raise FailedPrecondition("CHECKPOINT_FAILED", message) from None
        return self._files

    async def resume(self, held_descriptors: Sequence[int], progress: pb.Progress) -> None:
        if self._handle.is_alive:
            async with _step("RESTORE_FAILED", "resume the microVM"):
                await self._handle.run_guest()
        await asyncio.to_thread(shutil.rmtree, self._files, ignore_errors=True)

    async def cancel(self) -> None:
        with contextlib.suppress(RewarmError):
            await tasks.finishes_within(_CANCEL_SECONDS, self.resume((), pb.Progress()))

    @property
    def _memory_path(self) -> Path:
        return Path(f"/proc/{self._handle.pid}/fd/{launcher.MEMORY_FD}")


@contextlib.asynccontextmanager
async def _step(reason: str, action: str) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(_ANSWER_SECONDS):
            yield
    except TimeoutError:
        message = f"cannot {action}: it did not answer within {_ANSWER_SECONDS} s"
        raise FailedPrecondition(reason, message) from None
    except (monitor.MonitorError, OSError) as error:
        raise FailedPrecondition(reason, f"cannot {action}: {error}") from None


def _copy_memory(path: Path, folder: Path) -> None:
    """Write the pages that the guest has touched, one after the other. It blocks."""
    with (
        path.open("rb", buffering=0) as memory,
        (folder / launcher.PAGES_FILE).open("wb", buffering=0) as pages,
        (folder / launcher.EXTENTS_FILE).open("wb") as extents,
    ):
        for offset, length in _find_extents(memory.fileno()):
            launcher.copy_range(memory.fileno(), pages.fileno(), offset, length)
            extents.write(launcher.EXTENT.pack(offset, length))


def _find_extents(descriptor: int) -> Iterator[tuple[int, int]]:
    end = 0
    while True:
        try:
            start = os.lseek(descriptor, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        end = os.lseek(descriptor, start, os.SEEK_HOLE)
        yield start, end - start
