"""The base class of handles whose sandbox runs as a foreground command under the shim."""

import abc
import asyncio
import contextlib
import enum
import os
import signal
import time
from collections.abc import Sequence
from pathlib import Path

from rewarm._system import tasks
from rewarm.errors import FailedPrecondition, RewarmError
from rewarm_worker.driver import Checkpointer, ExitResult, InitStream, LegacyExec
from rewarm_worker.system import logs, original_id
from rewarm_worker.system.shim_process import ShimProcess

_KILL_SECONDS = 5
_GONE_INTERVAL = 0.25
# The pause between polls of a starting sandbox grows to this share of the time so far.
_POLL_SHARE = 0.025


class Status(enum.Enum):
    GONE = enum.auto()
    STARTING = enum.auto()
    RUNNING = enum.auto()


class ShimHandle(abc.ABC):
    checkpointer: Checkpointer | None = None
    legacy_exec: LegacyExec | None = None
    poll_interval: float
    """The shortest pause, in seconds, between calls of `_status` while the sandbox starts."""
    start_timeout = 600
    """The seconds that a start may take on a host that is not overloaded."""

    def __init__(self, folder: Path, *, is_restore: bool = False) -> None:
        self.folder = folder
        self.id = original_id.read(folder)
        self.shim = ShimProcess(folder)
        self._is_restore = is_restore

    async def start(self, command: Sequence[str], held: Sequence[int], *, is_restore: bool) -> None:
        """Start the command that runs the sandbox, and that exits when the sandbox does."""
        self._is_restore = is_restore
        await self.shim.start(command, held)

    @property
    def is_alive(self) -> bool:
        return self.shim.is_alive

    @property
    def cpu_seconds(self) -> float | None:
        return None

    async def wait_ready(self) -> None:
        starting = asyncio.ensure_future(self._wait_started())
        await tasks.race(starting, _sleep_scaled_by_load(self.start_timeout))
        if starting.cancelled():
            await self.abort()
            await self.signal(signal.SIGKILL)
            await tasks.finishes_within(_KILL_SECONDS, self.wait())
            problem = f"the sandbox did not start within {self.start_timeout} s, and was killed"
        else:
            problem = starting.result()
        if problem:
            reason = "RESTORE_FAILED" if self._is_restore else "START_FAILED"
            raise FailedPrecondition(reason, problem)

    async def wait(self) -> None:
        await self.shim.wait()
        # A sandbox can outlive its shim. If the status cannot be read, it may still run.
        while True:
            with contextlib.suppress(RewarmError):
                if await self._status() is Status.GONE:
                    return
            await asyncio.sleep(_GONE_INTERVAL)

    async def exit_result(self) -> ExitResult:
        code = self.shim.exit_code
        return ExitResult(code, code != 0 and await self._was_oom_killed())

    async def abort(self) -> None:
        await self.shim.kill()

    @abc.abstractmethod
    async def signal(self, number: signal.Signals) -> None: ...

    @abc.abstractmethod
    async def open_init_stream(self) -> InitStream: ...

    @abc.abstractmethod
    async def _status(self) -> Status: ...

    @abc.abstractmethod
    async def _was_oom_killed(self) -> bool: ...

    @abc.abstractmethod
    async def _start_error(self) -> str:
        """Return why the command never ran. Only valid if it was never seen running."""

    async def _is_responsive(self) -> bool:
        """Probe a restored sandbox, which can show as running and die at its first instruction."""
        return True

    async def _wait_started(self) -> str:
        """Wait until the sandbox runs or has exited, and return why its start failed, if it did."""
        await tasks.race(self._wait_running(), self.shim.wait())
        if self.is_alive and (not self._is_restore or await self._is_responsive()):
            return ""
        await self.shim.wait()
        return await self._why_start_failed()

    async def _wait_running(self) -> None:
        start = time.monotonic()
        while await self._status() is not Status.RUNNING:  # noqa: ASYNC110
            # Starts are slow when there are many, and polls must not take their CPU.
            await asyncio.sleep(max(self.poll_interval, (time.monotonic() - start) * _POLL_SHARE))

    async def _why_start_failed(self) -> str:
        """Explain an exit during the start, or return "" if the command ran and exited."""
        code, was_oom_killed = await self.exit_result()
        if was_oom_killed:
            return "the sandbox ran out of memory as it started"
        if (error := await self._start_error()) or code is None:
            return error or "the sandbox's launch was killed"
        # A plain exit code is the command's own, and a retry would repeat what the command did.
        line = logs.first_error_line(self.folder)
        if self._is_restore and (code >= 128 or line.startswith(("panic:", "fatal error:"))):
            message = f"the sandbox died with {code} as soon as it was restored"
            return f"{message}: {line}" if line else message
        return ""


async def _sleep_scaled_by_load(seconds: float) -> None:
    """Sleep for this long. Time counts more slowly while the host's load exceeds two per CPU."""
    normal_load = 2 * (os.cpu_count() or 1)
    while seconds > 0:
        await asyncio.sleep(1)
        seconds -= 1 / max(1, os.getloadavg()[0] / normal_load)
