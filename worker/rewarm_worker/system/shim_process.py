"""Starts a command under a shim, and watches it, even from a restarted worker."""

import asyncio
import contextlib
import os
import signal
import subprocess
from collections.abc import Sequence
from pathlib import Path

from rewarm._system import commands
from rewarm.errors import FailedPrecondition
from rewarm_worker import guest
from rewarm_worker.system import shim

_PID_INTERVAL = 0.005


class ShimProcess:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        # The shim holds this FIFO open. Unlike a pid, it cannot be reused by another process.
        self._alive_fifo = folder / "alive"

    async def start(self, command: Sequence[str], held: Sequence[int]) -> None:
        """Start the command. The shim keeps the descriptors in `held` open until it exits."""
        for name in (shim.PID, shim.EXIT, self._alive_fifo.name):
            (self.folder / name).unlink(missing_ok=True)
        for name in (shim.PID, shim.EXIT, shim.PRINTED):
            (self.folder / name).write_text(" " * 16)
        os.mkfifo(self._alive_fifo)
        alive = os.open(self._alive_fifo, os.O_RDWR)
        try:
            process = subprocess.Popen(  # noqa: ASYNC220
                [guest.find_init_binary(), "shim", *command],
                cwd=self.folder,
                env=commands.child_env(),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=(alive, *held),
                start_new_session=True,
            )
        finally:
            os.close(alive)
        if status := await commands.wait_for_exit(process):
            problem = f"cannot start a shim: {guest.find_init_binary()} exited with {status}"
            advice = "it may be from another version, or the host may be out of processes"
            raise FailedPrecondition("HOST_UNFIT", f"{problem}; {advice}")

    @property
    def is_alive(self) -> bool:
        if (descriptor := self._watch()) is not None:
            os.close(descriptor)
        return descriptor is not None

    async def wait(self) -> None:
        if (descriptor := self._watch()) is not None:
            try:
                await commands.wait_readable(descriptor)
            finally:
                os.close(descriptor)

    @property
    def exit_code(self) -> int | None:
        """The command's exit code, or None if it still runs or its shim was killed."""
        return shim.read_number(self.folder / shim.EXIT)

    async def kill(self) -> None:
        """Kill the command, first waiting for a newly started shim to record its pid."""
        pid_file = self.folder / shim.PID
        while self.is_alive and shim.read_number(pid_file) is None:  # noqa: ASYNC110
            await asyncio.sleep(_PID_INTERVAL)
        if self.is_alive and self.exit_code is None and (pid := shim.read_number(pid_file)):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def _watch(self) -> int | None:
        """Open a descriptor that becomes readable when the shim exits; None if it has exited."""
        try:
            descriptor = os.open(self._alive_fifo, os.O_RDONLY | os.O_NONBLOCK)
        except FileNotFoundError:
            return None
        try:
            os.read(descriptor, 1)
        except BlockingIOError:
            return descriptor
        os.close(descriptor)
        return None
